"""One broker's writer of dead letters, given the offsets that a share-partition would give it."""

from floodmark.coordinator.group.share.state import Cause, RecordState, StateBatch
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.records import batches
from tests.simulation.contents import stored_bytes
from tests.simulation.stories.driver import LONG_LEASES, NO_LAG_LIMIT, TOPIC, A, B, C, story

LETTERS = f"{TOPIC}.queue.dlq"
FLAG = {"errors.deadletterqueue.group.enable": "true"}
PATIENT = LONG_LEASES | NO_LAG_LIMIT


async def write(play, *offsets):
    """The offset below which these are done, or the error."""
    runs = [StateBatch(o, o, RecordState.ARCHIVING, 1, Cause.REJECTED) for o in offsets]
    writer = play.machines[A].broker.share_partitions._services.letters

    async def attempt():
        try:
            return await writer.write("billing", play.replica(A), runs)
        except KafkaError as error:
            return error.code.name

    return await play.machines[A].execute(attempt())


def letters_on(play, node):
    machine = play.machines[node]
    data = stored_bytes(machine.disk, machine.replica(play.cluster.partition_id(LETTERS)).log)
    return [r.key.decode() for _, batch in batches.split(data) for r in batches.read_records(batch)]


async def lose_the_answer_for_b(play):
    """B writes the letters of "a" and "b", and A hears only of the first."""
    await play.create_topic(LETTERS, [(B, C)], FLAG)
    await play.write("early", "a", "b", "c")
    await play.settle()
    assert await write(play, 1) == 2
    play.block(B, A)
    assert await write(play, 2) == "NETWORK_EXCEPTION"
    play.heal()
    assert letters_on(play, B) == ["a", "b"]


@story("letters are retried as new", settings=PATIENT)
async def test_a_letter_whose_answer_was_lost_is_written_once(play):
    await lose_the_answer_for_b(play)
    assert await write(play, 0, 2, 3) == 4
    assert letters_on(play, C) == ["a", "b", "early", "c"]


@story("other letters pass for a retry", settings=PATIENT)
async def test_another_letter_is_not_taken_for_the_retry_of_one_in_doubt(play):
    await lose_the_answer_for_b(play)
    assert await write(play, 3) == 4
    assert letters_on(play, C) == ["a", "b", "c"]


@story("a letter is done before it commits", settings=PATIENT)
async def test_a_letter_is_done_only_once_every_replica_in_sync_has_it(play):
    await play.create_topic(LETTERS, [(A, B, C)], FLAG)
    await play.write("a")
    await play.settle()
    play.cut(A, C)
    assert await write(play, 0) == "REQUEST_TIMED_OUT"
    play.heal()
    assert await write(play, 0) == 1
    assert letters_on(play, C) == ["a"]


@story()
async def test_the_first_letter_gets_all_its_replicas_while_a_broker_is_down(play):
    await play.write("a")
    play.kill(C)
    await play.until_isr(A, B)
    assert await write(play, 0) == 1
    await play.start(C)
    await play.settle()
    assert letters_on(play, C) == ["a"]


@story(settings=PATIENT)
async def test_a_record_that_has_been_deleted_waits_for_no_letter(play):
    await play.create_topic(LETTERS, [(A, B, C)])
    await play.write("a", "b")
    await play.machines[A].execute(play.replica(A).delete_records(1, 5))
    assert await write(play, 0, 1) == 1
    assert await write(play, 1) == "INVALID_CONFIG"
