"""What the tests of launchers run in place of a Worker."""

import asyncio
import os
import re
import sys
import threading
import time
from pathlib import Path

import psutil

from flowlet import StepError


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def broken(peers, cache):
    raise ValueError("no worker today")


class Probe:
    def __init__(self, peers, cache):
        asyncio.get_running_loop()
        self.peers = peers
        self.cache = cache
        self.polls = 0
        self.released = asyncio.Event()

    async def echo(self, value=None):
        return value

    async def pid(self):
        return os.getpid()

    async def get(self, name):
        return getattr(self, name)

    async def surroundings(self):
        return os.getcwd(), sys.path, dict(os.environ)

    async def read(self, name):
        return Path(name).read_text()

    async def relay(self, index, method, *arguments):
        return await self.peers[index].call(method, *arguments)

    async def everyone(self):
        return await asyncio.gather(*(peer.call("pid") for peer in self.peers))

    async def poll(self):
        self.polls += 1
        try:
            await self.released.wait()
        finally:
            self.polls -= 1

    async def until_polls(self, count):
        while self.polls != count:
            await asyncio.sleep(0.002)

    async def release(self):
        self.released.set()

    async def fail(self, how):
        class Local(Exception):
            pass

        match how:
            case "step":
                try:
                    {}["price"]
                except KeyError as error:
                    raise StepError("parse", error, {"id": 1}) from error
            case "record":
                raise StepError("parse", Picky(7, "too high"), threading.Lock())
            case "local":
                raise Local("only here")
            case "connection":
                raise ConnectionResetError("the database has gone")
            case "cancelled":
                raise asyncio.CancelledError
            case "unpicklable":
                return threading.Lock()
            case "unloadable":
                return Unloadable()

    async def exit(self, code):
        os._exit(code)

    async def say(self, text):
        print(text)

    async def leave_open(self, path):
        sys.kept = open(path, "w")  # noqa: SIM115
        sys.kept.write("buffered")

    async def fork(self):
        if not (pid := os.fork()):
            time.sleep(60)
            os._exit(0)
        return pid

    async def hold_the_gil(self):
        print("holding")
        re.match("(a*)*b", "a" * 100)
