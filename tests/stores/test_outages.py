"""Outages, rate limits and redirects, with the default retries at a hundredth of their times."""

import base64
import io
import socket
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

import asynctensor as at
from asynctensor._stores.remote import client, probe, server
from tests.stores.servers import Reply, WebServer, options_for
from tests.support import MIB, assert_same, eventually, noise

SCALE = 100


@pytest.fixture(autouse=True)
def scaled(monkeypatch):
    for name in ("OUTAGE_SECONDS", "FIRST_PAUSE_SECONDS", "LONGEST_PAUSE_SECONDS"):
        monkeypatch.setattr(server, name, getattr(server, name) / SCALE)
    server.server_at.cache_clear()


@pytest.fixture
def only_pauses_count(monkeypatch):
    """Toward a request's patience, which a loaded machine would otherwise use up."""
    clock, backoff = threading.local(), server._backoff

    def now():
        return getattr(clock, "seconds", 0.0)

    def counted(failures):
        clock.seconds = now() + (pause := backoff(failures))
        return pause

    monkeypatch.setattr(server, "_backoff", counted)
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr(server.Server, "_ask", lambda self, asked_pause: asked_pause())  # it shares times of threads


def stored(tree):
    at.save(tree, file := io.BytesIO()).result()
    return file.getvalue()


def outage(is_hit, reply):
    """Of a minute, from the first request that it hits."""
    ends = []

    def meddle(request):
        if is_hit(request):
            ends.append(time.monotonic() + 60 / SCALE)
        return reply if ends and time.monotonic() < ends[0] else None

    return meddle


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("hit", ["uploads", "partNumber=2", "index.json", "list-type"])
def test_a_save_and_a_load_outlast_an_outage(proxy, folder, hit, status, only_pauses_count):
    tree, options = {"w": noise(9 * MIB if "." not in hit and "-" not in hit else 9)}, options_for(proxy.server_port)
    proxy.meddle = outage(lambda request: hit in request.target, Reply(status))
    at.save(tree, folder, shard_bytes=MIB, storage_options=options).result(60)
    proxy.meddle = outage(lambda request: hit in request.target or request.is_for_data, Reply(status))
    assert_same(at.load(folder, storage_options=options).result(60)["w"], tree["w"])


def test_a_read_outlasts_dropped_connections(web, only_pauses_count):
    web.put("/x", stored({"w": noise(MIB // 2)}))
    meddle = outage(lambda request: request.is_for_data, True)

    def hang_up(request):
        if meddle(request):
            raise ConnectionError

    web.meddle = hang_up
    assert_same(at.load(f"{web.url}/x").result(60)["w"], noise(MIB // 2))


def test_a_lasting_outage_ends_in_its_error(proxy, folder):
    proxy.meddle = lambda request: Reply(503)
    options = options_for(proxy.server_port)
    transfers = at.save({}, f"{folder}/x", storage_options=options), at.load(f"{folder}/y", storage_options=options)
    for transfer in transfers:
        with pytest.raises(OSError, match="503"):
            transfer.result(60)


def test_a_mistyped_address_is_not_taken_for_an_outage(monkeypatch):
    monkeypatch.setattr(server, "OUTAGE_SECONDS", 3600)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            at.load(f"http://127.0.0.1:{unused.getsockname()[1]}/x").result(60)


def test_a_stalled_part_is_sent_again(proxy, folder, monkeypatch):
    monkeypatch.setattr(client, "_WRITE_TIMEOUT", timedelta(seconds=6))
    tries, ended = [], threading.Event()

    def stall_once(request):
        if request.part_number == 2 and not (tries.append(1) or tries[1:]):
            ended.wait(60)
            return Reply(500)

    proxy.meddle, options = stall_once, options_for(proxy.server_port)
    try:
        at.save({"w": noise(9 * MIB)}, f"{folder}/x", storage_options=options).result(60)
    finally:
        ended.set()
    assert len(tries) > 1
    assert_same(at.load(f"{folder}/x", storage_options=options).result(60)["w"], noise(9 * MIB))


@pytest.mark.parametrize("header", [{"retry-after": "1"}, {"ratelimit": '"resolvers";r=0;t=1'}])
def test_a_rate_limit_is_waited_for(web, header, monkeypatch):
    monkeypatch.setattr(server, "OUTAGE_SECONDS", 0.5)
    web.put("/x", stored({"w": noise(9)}))
    end = time.monotonic() + 1
    web.meddle = lambda request: time.monotonic() < end and Reply(429, headers=header)
    assert_same(at.load(f"{web.url}/x").result(60)["w"], noise(9))
    assert len(web.requests) <= 3


def test_a_wait_of_hours_is_reported(web):
    web.meddle = lambda request: Reply(429, headers={"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with pytest.raises(OSError, match=r"429.*asks for a wait of \d+ seconds"):
        at.load(f"{web.url}/x").result(60)


@pytest.mark.parametrize("uses", [1000, 3, 1])
def test_a_redirect_is_followed_once_while_its_target_serves(web, uses):
    with WebServer() as cdn:
        cdn.put("/blob", stored({"w": noise(8 * MIB)}))
        web.meddle = lambda _: Reply(302, headers={"location": f"{cdn.url}/blob?signature={time.monotonic_ns()}%2F"})

        def expire(request):
            seen = [each for each in cdn.requests if each.target == request.target]
            return seen.index(request) >= uses and Reply(403)

        cdn.meddle = expire
        options = {"client_options": {"default_headers": {"Authorization": "Bearer dummy"}}}
        assert_same(at.load(f"{web.url}/x", storage_options=options).result(60)["w"], noise(8 * MIB))
    assert len(web.requests) == 2 or uses < 1000
    assert all("authorization" in each.headers for each in web.requests)
    assert not any("authorization" in each.headers for each in cdn.requests)


def test_a_probe_follows_only_web_urls(web, tmp_path):
    web.meddle = lambda _: Reply(302, headers={"location": (tmp_path / "x").as_uri()})
    assert probe.probe(f"{web.url}/x", {}).url == f"{web.url}/x"


@pytest.mark.parametrize("route", ["variable", "option"])
def test_client_settings_are_kept(web, route, monkeypatch):
    options = options_for(web.server_port)
    if route == "variable":
        monkeypatch.setenv("AWS_USER_AGENT", "mine")
    else:
        options["user_agent"] = "mine"
    web.put("/bucket/x", stored({}))
    at.load("s3://bucket/x", storage_options=options).result(60)
    assert {each.headers["user-agent"] for each in web.requests} == {"mine"}


def test_a_folder_that_is_also_an_empty_blob(web):
    listing = b"""<EnumerationResults><Blobs><Blob><Name>model/model.safetensors</Name><Properties>
    <Last-Modified>Fri, 25 Dec 2026 00:00:00 GMT</Last-Modified><Content-Length>9</Content-Length>
    <Content-Type>x</Content-Type></Properties></Blob></Blobs></EnumerationResults>"""
    web.put("/box/model", b"")
    web.put("/box/model/model.safetensors", stored({"w": np.ones(3)}))
    dated = {"last-modified": "Fri, 25 Dec 2026 00:00:00 GMT"}

    def azure(request):
        reply = Reply(200, listing) if "comp=list" in request.target else web.answer(request)
        return Reply(reply.status, reply.body, reply.headers | dated)

    web.meddle = azure
    options = {"endpoint": web.url, "account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()}
    assert list(at.load("az://box/model", storage_options=options).result(60)) == ["w"]


def test_a_cancelled_read_stops_asking(web, monkeypatch):
    monkeypatch.setattr(server, "OUTAGE_SECONDS", 3600)
    web.put("/x", stored({"w": noise(MIB // 2)}))
    web.meddle = lambda request: request.is_for_data and Reply(500)
    asking, patiently = [], server.Server.patiently

    def counted(*arguments, **options):
        asking.append(1)
        try:
            return patiently(*arguments, **options)
        finally:
            asking.pop()

    monkeypatch.setattr(server.Server, "patiently", counted)
    loading = at.load(f"{web.url}/x")
    eventually(lambda: len(web.requests) > 3)
    loading.cancel()
    with pytest.raises(at.TransferCancelled):
        loading.result(60)
    eventually(lambda: not asking)
