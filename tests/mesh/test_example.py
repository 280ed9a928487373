"""The manual's example of every kind of call."""


async def test_the_messaging_example_runs(processes):
    example = processes.example("messaging.py")
    assert await example.wait() == 0
    assert example.output.splitlines() == [
        "Price(cents=400)",
        "Price(cents=300)",
        "shop.fruit: sold one pear",
    ]
