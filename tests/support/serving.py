"""A real `ggsteer serve` process on this machine."""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager


class Server:
    def __init__(self, process, url):
        self.process, self.url, self.port = process, url, int(url.rpartition(":")[2])

    def call(self, path, body=None, **headers):
        """The status, and the body as JSON where it is that."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            content = response.read()
            return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content

    def wait_until(self, path, holds):
        for _ in range(2400):
            if holds(answer := self.call(path)[1]):
                return answer
            time.sleep(0.05)
        raise AssertionError(f"{path} still gives {answer}")


@contextmanager
def serving(*options):
    command = [sys.executable, "-m", "ggsteer", "serve", "--port", "0", "-t", "1", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Listening"))
            yield Server(process, line.split()[-1])
        finally:
            process.terminate()
            log = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "Traceback" not in log, log
