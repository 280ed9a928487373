"""The fuzzer's targets take their seeds, and the inputs that once were faults."""

import inspect

import pytest

from tests.stress import tamper, targets

HOSTED = [target for target in targets.SEEDS if inspect.isasyncgenfunction(inspect.unwrap(target))]


@pytest.mark.parametrize("target", [targets.frames, targets.websocket_frames])
def test_decoders(target):
    for seed in targets.SEEDS[target]:
        for place in range(len(seed)):
            target(seed[:place] + targets.CUT + seed[place:])


@pytest.mark.parametrize("target", HOSTED)
async def test_hosts(target, mock_clock):
    async with target() as check:
        for seed in targets.SEEDS[target]:
            await check(seed)


@pytest.mark.parametrize("frame", range(15, 120, 12))
def test_a_frame_of_the_wrong_shape_ends_no_host(frame):
    assert tamper.tampering(bytes([frame, frame % 9, frame % 11])) > frame
