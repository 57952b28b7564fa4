"""What a story accepts as proof that it has caught a planted bug."""

import pytest

from tests.simulation.stories.driver import A, story

pytestmark = pytest.mark.interpreted

BUG = "no throttle"


async def wait_in_vain(play):
    await play.until(lambda: False, timeout_s=1)


async def ask_a_dead_broker(play):
    play.kill(A)
    await play.read(A)


@pytest.mark.parametrize("script", [wait_in_vain, ask_a_dead_broker])
def test_time_out_is_no_catch(script):
    with pytest.raises(TimeoutError):
        story(BUG)(script)(BUG)


def test_story_that_passes_despite_its_bug_fails():
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        story(BUG)(lambda play: play.write("m1"))(BUG)
