"""Clients of the metering example that retry, and know what it must answer."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from decimal import Decimal
from itertools import count

import httpx

from tests.embedding.metering import PRICES, event, new_client, total_in, total_of
from tests.helpers import until

QUOTA = 100
_QUESTIONS_OF_A_CUSTOMER = 110
# A customer's amounts are the powers of three, so no losses and doublings can cancel out. The next has too many digits.
_AMOUNTS = [f"{Decimal(3**power).scaleb(-6):f}" for power in range(38)]
_SENDERS, _ASKERS = 4, 8


class Load:
    """Each try goes to one of `urls`, which may change meanwhile."""

    def __init__(self, url, seed):
        self.urls = [url]
        # Of all tries, by status or by the error of the connection.
        self.outcomes = Counter()
        self.reads = 0
        self.chance = random.Random(seed)
        # What has been acknowledged, by customer.
        self._events = defaultdict(list)
        self._decisions = defaultdict(dict)
        self._sent, self._answered = [], []
        self._customers = count()
        self._asked = 0
        self._ending = False

    @asynccontextmanager
    async def running(self):
        async with asyncio.TaskGroup() as clients:
            for work in [self._send] * _SENDERS + [self._ask] * _ASKERS:
                clients.create_task(work())
            yield
            self._ending = True

    async def until_some_is_served(self):
        """It returns with a quota partly used, so whatever happens next happens to that quota."""
        answers, reads = len(self._answered) + self.chance.randrange(20, 80), self.reads + 2 * _SENDERS

        def partly_used():
            customer, number = self._question(self._asked).values()
            return self._decisions.get(customer) and int(number) < QUOTA

        await until(lambda: len(self._answered) >= answers and self.reads >= reads and partly_used(), 60)

    async def send_one(self):
        async with new_client() as client:
            await self._report(client, [next(self._events_of_a_new_customer())])

    async def check(self, service):
        """It stops the server, after which nothing more can be written."""
        expected = {customer: total_of(events) for customer, events in self._events.items()}
        unread = list(expected)

        async def read():
            async with new_client() as client:
                while unread:
                    await self._read(client, unread.pop())

        await asyncio.gather(*(read() for _ in range(_SENDERS)))

        assert self._decisions
        for customer, decisions in self._decisions.items():
            answers = sorted((each["allowed"], each["left"]) for each in decisions.values())
            refused = [(False, 0)] * (_QUESTIONS_OF_A_CUSTOMER - QUOTA)
            assert answers == refused + [(True, left) for left in range(QUOTA)], customer

        def billed():
            totals = Counter()
            for invoice in service.written("invoices"):
                totals[invoice["customer"]] += Decimal(invoice["total"])
            return totals

        costs = Counter({customer: cost for customer, (_, cost) in expected.items()})
        await until(lambda: billed() >= costs)
        await service.stop()
        assert billed() == costs
        periods = Counter((invoice["customer"], invoice["from"]) for invoice in service.written("invoices"))
        assert set(periods.values()) == {1}
        assert service.written("dead_letters") == []

    def summary(self):
        return (
            f"{len(self._sent)} events, {len(self._answered)} questions, {len(self._decisions)} quotas, "
            f"{self.reads} fresh reads, outcomes {dict(self.outcomes)}"
        )

    async def _send(self):
        customers = []
        async with new_client() as client:
            while not self._ending:
                customers += [self._events_of_a_new_customer() for _ in range(8 - len(customers))]
                events = []
                for customer in self.chance.choices(customers, k=self.chance.randrange(1, 20)):
                    if (new := next(customer, None)) is not None:
                        events.append(new)
                    elif customer in customers:
                        customers.remove(customer)
                if events:
                    await self._report(client, events)
                    await self._read(client, events[-1]["customer"])

    def _events_of_a_new_customer(self):
        customer, meter = f"user {next(self._customers)}", self.chance.choice(list(PRICES))
        return (event(id, customer, amount, meter) for id, amount in enumerate(_AMOUNTS))

    async def _report(self, client, events):
        repeats = [self._earlier(self._sent or events) for _ in range(self.chance.randrange(4))]
        await self._request(client, "POST", "/usage", repeats + events)
        self._sent += events
        for each in events:
            self._events[each["customer"]].append(each)

    async def _read(self, client, customer):
        """A customer has one sender, which is not sending now. So only one total is right."""
        response = await self._request(client, "GET", f"/usage/{customer}")
        assert total_in(response.json()) == total_of(self._events[customer]), customer
        self.reads += 1

    async def _ask(self):
        async with new_client() as client:
            while not self._ending or self._asked % _QUESTIONS_OF_A_CUSTOMER:
                if self._answered and self.chance.random() < 0.2:
                    question = self._earlier(self._answered)
                    decision = (await self._request(client, "POST", "/quota", question)).json()
                    assert decision == self._decisions[question["customer"]][question["id"]]
                else:
                    question = self._question(self._asked)
                    self._asked += 1
                    decision = (await self._request(client, "POST", "/quota", question)).json()
                    assert decision.items() >= question.items()
                    self._decisions[question["customer"]][question["id"]] = decision
                    self._answered.append(question)

    def _question(self, number):
        customer, id = divmod(number, _QUESTIONS_OF_A_CUSTOMER)
        return {"customer": f"asker {customer}", "id": str(id)}

    def _earlier(self, requests):
        """A crash is most likely to lose the latest."""
        return self.chance.choice(requests[-20:] if self.chance.random() < 0.5 else requests)

    async def _request(self, client, method, path, body=None):
        async with asyncio.timeout(60):
            while True:
                # A new connection may reach another worker.
                headers = {"Connection": "close"} if self.chance.random() < 0.2 else {}
                url = self.chance.choice(self.urls) + path
                try:
                    response = await client.request(method, url, json=body, headers=headers)
                except (httpx.NetworkError, httpx.RemoteProtocolError) as error:
                    self.outcomes[type(error).__name__] += 1
                else:
                    self.outcomes[response.status_code] += 1
                    if response.is_success:
                        return response
                    assert response.status_code in (429, 503), response.text
                await asyncio.sleep(0.01)
