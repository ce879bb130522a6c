"""python -S -E client.py SOCKET NPROC SCRIPT FLAGS...: run a script on the fork server, as if it were our child."""

import marshal
import os
import socket
import sys


def main():
    path, processes, *argv = sys.argv[1:]
    request = marshal.dumps({"processes": int(processes), "argv": argv, "cwd": os.getcwd(), "env": dict(os.environ)})
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"\0"], [sys.stdout.fileno(), sys.stderr.fileno()])
        server.sendall(request)
        status = server.recv(1)
    sys.exit(status[0] if status else "the fork server went away")


if __name__ == "__main__":
    main()
