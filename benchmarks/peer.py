"""Start BullMQ and Redis, the peer that hookctl is compared with. This requires redis-server and Node.js."""

import subprocess
from pathlib import Path

from bench import BENCHMARK_DIRECTORY, find_free_port, is_listening, wait_until
from sink import SECRET

PEER_MODULES = Path.home() / ".cache/hookctl-benchmarks"


def start_redis(bench):
    """Start Redis with an append-only file that is synced once a second, and return its process."""
    port = find_free_port()
    bench.env |= {"PEER_MODULES": str(PEER_MODULES), "REDIS_PORT": str(port), "WEBHOOK_SECRET": SECRET}
    storage_options = ("--dir", bench.directory, "--save", "", "--appendonly", "yes")
    process = bench.start_process("redis-server", "--bind", "127.0.0.1", "--port", port, *storage_options)
    wait_until(lambda: is_listening(port))
    return process


def start_bullmq(bench, *options):
    if not PEER_MODULES.exists():
        subprocess.run(
            ["npm", "install", "--silent", "--prefix", PEER_MODULES, "bullmq", "ioredis", "undici"], check=True
        )
    return bench.start_process("node", BENCHMARK_DIRECTORY / "bullmq.mjs", *options)
