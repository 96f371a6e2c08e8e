"""A real `ggsteer serve` process on this machine."""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from threading import Thread


class Server:
    def __init__(self, process, url):
        self.process, self.url, self.port = process, url, int(url.rpartition(":")[2])
        self.log, self.headers, self.last_headers = [], {}, {}

    def call(self, path, body=None, method=None, **headers):
        """The status, and the body as JSON where it is that."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self.headers | headers, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            content, self.last_headers = response.read(), response.headers
            return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content

    def wait_until(self, path, holds):
        for _ in range(2400):
            if holds(answer := self.call(path)[1]):
                return answer
            time.sleep(0.05)
        raise AssertionError(f"{path} still gives {answer}")


@contextmanager
def serving(*options, killed=False):
    command = [sys.executable, "-m", "ggsteer", "serve", "--port", "0", "-t", "1", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            before = []
            while not (line := process.stderr.readline()).startswith("Listening"):
                assert line, "".join(before)
                before.append(line)
            server = Server(process, line.split()[-1])
            reading = Thread(target=lambda: [server.log.append(line) for line in process.stderr])
            reading.start()
            yield server
        finally:
            process.terminate()
            process.wait(120)
        reading.join()
    assert process.returncode == (-9 if killed else 0) and "Traceback" not in "".join(server.log), "".join(server.log)
