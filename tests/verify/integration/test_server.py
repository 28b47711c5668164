"""One model behind a threaded HTTP server, which starts a thread for each request."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.verify.small_model import FORWARD, assert_served, build

CLIENTS, REQUESTS, HANG_SECONDS = 4, 8, 120
pytestmark = pytest.mark.usefixtures("each_launcher")


def answers_from(handle):
    """What a server replies to concurrent requests for 0, 1, 2 and so on."""
    together = threading.Barrier(CLIENTS, timeout=HANG_SECONDS)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            together.wait()
            body = json.dumps(handle(int(self.path[1:]))).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    def ask(index):
        with contextlib.closing(HTTPConnection(*server.server_address, timeout=HANG_SECONDS)) as connection:
            connection.request("GET", f"/{index}")
            return json.load(connection.getresponse())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        server.daemon_threads = False  # so that closing it joins them
        pool.submit(server.serve_forever, 0.01)
        try:
            return list(pool.map(ask, range(REQUESTS)))
        finally:
            server.shutdown()


@pytest.fixture
def score(device):
    model, batches = build(device)[0], [build(device, seed)[1:] for seed in range(REQUESTS)]
    return torch.inference_mode()(lambda index: model(*batches[index]).item())


def assert_native(scores, score):
    torch.testing.assert_close(torch.tensor(scores), torch.tensor([score(index) for index in range(REQUESTS)]))


def test_enable_serves_every_request(score, enable, block):
    report = enable(strict=True)
    scores = answers_from(score)
    assert_served(report, FORWARD)
    assert report.hits["gelu"] == report.hits["cross_entropy"] == REQUESTS
    with block(False):
        assert_native(scores, score)


def test_a_block_in_each_handler_counts_its_own_request(score, block):
    def handle(index):
        with block(index % 4 > 0, strict=True) as report:
            return score(index), [report.hits["gelu"], report.hits["cross_entropy"]]

    scores, hits = zip(*answers_from(handle), strict=True)
    assert list(hits) == [[int(index % 4 > 0)] * 2 for index in range(REQUESTS)]
    assert_native(scores, score)
