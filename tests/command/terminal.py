"""Programs on a pseudo-terminal, and the commands and options that the help lists."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios


class Terminal:
    def __init__(self, words, env, cwd, columns=80, **options):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self.process = subprocess.Popen(
            [str(word) for word in words],
            env={name: str(value) for name, value in env.items() if value is not None},
            cwd=cwd,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **({"stdin": slave, "stdout": slave, "stderr": slave} | options),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self, until=None):
        """What is shown until it matches a pattern, or else until the program ends."""
        shown = b""
        while not (until and re.search(until, shown.decode(errors="replace"))):
            assert select.select([self.master], [], [], 120)[0], shown
            try:
                shown += os.read(self.master, 65536)
            except OSError:
                assert not until, shown
                break
        return shown.decode().replace("\r\n", "\n")


def commands(megaaot):
    return re.findall(r"^  (\w+(?: \w+)?)  ", megaaot("--help").stdout, re.MULTILINE)


def options(megaaot, command):
    text = megaaot(*command.split(), "--help").stdout
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
