"""URLs, credentials and `storage_options`."""

import base64
import json
import sys

import pytest
import safetensors.numpy

import asynctensor as at
from tests.stores.servers import KEY_ID, QUICK_RETRIES, SECRET, WebServer, options_for
from tests.streams.certificates import loopback_tls
from tests.support import assert_same, noise, run_python

ARRAY = noise(200_000)
DATA = safetensors.numpy.save({"w": ARRAY})


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"ftp://me:{SECRET}@127.0.0.1/file", "ftp:// is not a known kind"),
        ("s3:///file", "names no bucket"),
        (f"s3://me:{SECRET}@bucket/file", "storage_options"),
        (f"s3://bucket/file?sig={SECRET}", "storage_options"),
        ("s3://bucket/a//b", "empty"),
        ("s3://bucket/a/../b", r"'\.\.'"),
    ],
)
def test_a_bad_url_raises_at_the_call(web, url, message):
    with pytest.raises(ValueError, match=message) as caught:
        at.load(url, storage_options=options_for(web.server_port))
    assert SECRET not in str(caught.value)


def test_a_bad_port_raises_at_the_call():
    with pytest.raises(ValueError, match="no valid host and port"):
        at.load("http://127.0.0.1:port/file")


def test_a_web_server_cannot_be_written(web):
    with pytest.raises(ValueError, match="can only be read"):
        at.save(ARRAY, f"{web.url}/file")
    assert web.requests == []


def test_unknown_options_are_named(web):
    with pytest.raises(ValueError, match="'region'"):
        at.load(f"{web.url}/file", storage_options={"region": "us-east-1"})
    with pytest.raises(ValueError, match="'colour'"):
        at.load("s3://bucket/file", storage_options=options_for(web.server_port) | {"colour": "red"}).result(60)
    with pytest.raises(TypeError, match="mapping"):
        at.load(f"{web.url}/file", storage_options="region")
    with pytest.raises(TypeError, match="default_headers must be a mapping"):
        at.load(f"{web.url}/file", storage_options={"client_options": {"default_headers": "accept: */*"}})


@pytest.mark.parametrize("option", ["access_key_id", "session_token", "endpoint"])
def test_an_option_that_makes_obstore_panic_is_an_ordinary_error(web, option):
    wrong = web.url.removeprefix("http://") if option == "endpoint" else f"{SECRET}\n"
    options = options_for(web.server_port) | {option: wrong}
    for start in (at.load, lambda url, **rest: at.save(ARRAY, url, **rest)):
        with pytest.raises(ValueError, match="no line breaks") as caught:
            start("s3://bucket/file", storage_options=options).result(60)
        assert SECRET not in str(caught.value)


def test_a_missing_extra_says_what_to_install(web, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ImportError, match=r"asynctensor\[remote\]"):
        at.load(f"{web.url}/file")


def test_the_usual_variables_are_read_at_each_call(web, monkeypatch):
    web.put("/bucket/file", DATA)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    for key_id in ("dummy-one", "dummy-two"):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
        assert_same(at.load("s3://bucket/file").result(60)["w"], ARRAY)
        assert f"Credential={key_id}/" in web.requests[-1].headers["authorization"]
    at.load("s3://bucket/file", storage_options=options_for(web.server_port)).result(60)
    assert f"Credential={KEY_ID}/" in web.requests[-1].headers["authorization"]


def test_a_credential_provider(web):
    web.put("/bucket/file", DATA)
    keys = {"access_key_id": "dummy-provided", "secret_access_key": SECRET, "expires_at": None}
    options = options_for(web.server_port) | {"credential_provider": lambda: keys}
    at.load("s3://bucket/file", storage_options=options).result(60)
    assert "Credential=dummy-provided/" in web.requests[-1].headers["authorization"]


def test_a_web_server_gets_its_query_and_no_cloud_credentials(web, monkeypatch):
    for name, value in {"ENDPOINT_URL": web.url, "ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    web.put("/a b", DATA)
    at.load(f"{web.url}/a%20b?token=a%2Fb#part").result(60)
    assert {(each.target, each.headers.get("authorization")) for each in web.requests} == {("/a%20b?token=a%2Fb", None)}


def test_headers_and_logins(web):
    web.put("/file", DATA)
    options = {"client_options": {"default_headers": {"authorization": "Bearer dummy"}}}
    at.load(f"{web.url}/file", storage_options=options).result(60)
    assert web.requests[-1].headers["authorization"] == "Bearer dummy"
    at.load(f"{web.url}/file".replace("//", "//me:p%40ss@")).result(60)
    assert web.requests[-1].headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_https_checks_the_certificate():
    server, tls = WebServer(), loopback_tls()
    server.socket = tls.server.wrap_socket(server.socket, server_side=True)
    server.put("/file", DATA)
    url, options = f"https://127.0.0.1:{server.server_port}/file", {"retry_config": QUICK_RETRIES}
    with server:
        with pytest.raises(OSError, match="certificate is not trusted"):
            at.load(url, storage_options=options).result(60)
        options["client_options"] = {"root_certificate": tls.certificate}
        assert_same(at.load(url, storage_options=options).result(60)["w"], ARRAY)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_clouds_are_read_from_a_stand_in(web, scheme):
    account = {
        "gcs_base_url": web.url,
        "disable_oauth": True,
        "client_email": "",
        "private_key": "",
        "private_key_id": "",
    }
    options = {
        "gs": {"service_account_key": json.dumps(account), "allow_http": True},
        "az": {"endpoint": web.url, "account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()},
    }
    web.put("/bucket/file", DATA)

    def dated(request):
        reply = web.answer(request)
        reply.headers["last-modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        return reply

    web.meddle = dated
    assert_same(at.load(f"{scheme}://bucket/file", storage_options=options[scheme]).result(60)["w"], ARRAY)


def test_a_fork_gets_advice_rather_than_a_hang(web):
    web.put("/file", DATA)
    code = """
        import os, sys
        import asynctensor as at
        at.load(sys.argv[1]).result(20)
        if os.fork() == 0:
            try:
                at.load(sys.argv[1]).result(20)
            except OSError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "start workers with 'spawn'" in run_python(code, f"{web.url}/file").stdout


def test_a_program_that_ends_finishes_its_upload(s3, folder):
    code = """
        import json, sys
        import numpy as np, asynctensor as at
        at.save({"w": np.ones(9 << 20, "uint8")}, sys.argv[1], storage_options=json.loads(sys.argv[2]))
    """
    ended = run_python(code, f"{folder}/file", json.dumps(s3.options))
    assert (ended.returncode, ended.stderr) == (0, "")
    assert safetensors.numpy.load(s3.get(f"{folder}/file"))["w"].sum() == 9 << 20


def test_a_second_thread_waits_for_the_import_of_obstore(web):
    code = """
    import sys, threading, time
    from asynctensor._stores.remote.client import Client, checked_options

    inside = threading.Event()

    def pause_in_the_package(frame, event, _):
        # Its submodule is whole here, but the package does not have its functions yet.
        if frame.f_globals.get("__name__") == "obstore" and "store" in frame.f_globals and not inside.is_set():
            inside.set()
            time.sleep(0.5)
        return pause_in_the_package

    def connect():
        Client(sys.argv[1], checked_options(None)).store(writing=False)

    threading.settrace(pause_in_the_package)
    threading.Thread(target=connect).start()
    assert inside.wait(60)
    connect()
    print(hasattr(sys.modules["obstore"], "get"))
    """
    assert run_python(code, f"{web.url}/file").stdout == "True\n"
