"""A second process that writes a scenario's state when it is told to."""

import select
import subprocess
import sys

from tests.stress import scenarios
from tests.support import ROOT


class Rival(subprocess.Popen):
    def __init__(self):
        command = [sys.executable, "-m", "tests.stress.rival"]
        super().__init__(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def write(self, scenario, version):
        """Returns when the rival has ended, or waits for a lock."""
        self.stdin.write(f"{type(scenario).__name__} {version} {scenario.folder}\n".encode())
        select.select([self.stdout], [], [], 60)

    def outcome(self):
        while (line := self.stdout.readline().decode().strip()) == "waiting":
            pass
        return line


def main():
    from asynctensor._stores.turn import Turn

    take = Turn.take
    Turn.take = lambda turn, job: (print("waiting", flush=True), take(turn, job))
    for line in sys.stdin:
        kind, version, folder = line.rstrip("\n").split(" ", 2)
        try:
            getattr(scenarios, kind)(folder).write(scenarios.state(int(version)))
            print("saved", flush=True)
        except Exception as error:
            print(type(error).__name__, flush=True)


if __name__ == "__main__":
    main()
