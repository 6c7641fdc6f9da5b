"""`launcher.py WAY COMMAND...` runs the command in one of the ways in which jobs lose their
descriptors or their first process."""

import os
import signal
import sys


def close_descriptors():
    os.closerange(3, 1 << 16)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def main(way, command):
    if way == "subprocess":
        import subprocess

        subprocess.Popen(command)
        crash()
    elif way == "multiprocessing":
        import multiprocessing

        spawning = multiprocessing.get_context("spawn")
        spawning.Process(target=os.execvp, args=(command[0], command)).start()
        crash()
    elif way == "closerange":
        close_descriptors()
    elif way == "daemon":
        close_descriptors()
        for _ in range(2):
            if os.fork():
                os._exit(0)
            os.setsid()
        os.environ.clear()
    elif way == "relay":
        close_descriptors()
        for _ in range(20):
            if os.fork():
                os._exit(0)
    else:
        sys.exit(f"no such way: {way}")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
