import random
from math import inf

import trio

from zlink_trio.net.alarms import Alarm, Alarms


class Noting(Alarm):
    def __init__(self, alarms, rung):
        super().__init__(alarms)
        self.rung = rung

    def ring(self):
        self.rung.append((self, trio.current_time()))


async def test_each_alarm_rings_once_just_after_its_last_deadline(autojump_clock, nursery):
    alarms, rung, due, dice = Alarms(), [], {}, random.Random(1)
    await nursery.start(alarms.run)
    pool = [Noting(alarms, rung) for _ in range(1500)]
    for alarm in dice.choices(pool, k=5000):
        due[alarm] = dice.choice([inf, 1.0, dice.uniform(0, 3)])
        alarm.clear() if due[alarm] == inf else alarm.set(due[alarm])
    await trio.sleep(4)
    assert len(rung) == len(dict(rung)) == sum(deadline < inf for deadline in due.values())
    assert all(0 <= moment - due[alarm] < 0.0101 for alarm, moment in rung)


async def test_alarms_of_one_moment_ring_in_the_order_they_were_set(autojump_clock, nursery):
    alarms, rung = Alarms(), []
    await nursery.start(alarms.run)
    pool = [Noting(alarms, rung) for _ in range(600)]
    for alarm in pool:
        alarm.set(-inf)
    await trio.sleep(1)
    assert [alarm for alarm, _ in rung] == pool
