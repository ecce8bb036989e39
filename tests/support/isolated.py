"""Runs a server and then a client, once `unshare -rn` has given this process a network with nothing in it.

The argument is JSON: the server's command, the client's command and the client's whole environment.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if __name__ == "__main__":
    server, client, environment = json.loads(sys.argv[1])
    with open("/proc/net/route") as routes:
        assert not routes.readlines()[1:]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    with subprocess.Popen(server, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"Serving ")
            sys.exit(subprocess.run(client, env=environment, stdin=subprocess.DEVNULL, timeout=240).returncode)
        finally:
            process.kill()
