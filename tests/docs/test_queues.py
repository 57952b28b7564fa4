"""The guide to queues, from the first job to its dead letter."""

from tests.support import wait_until
from tests.support.manual import RunningExample, example

PAGE = "docs/guides/queues.md"


def test_two_jobs_are_done_and_one_becomes_a_letter(brisk_broker, topic_name, tmp_path):
    def own(block):
        return block.replacing({"thumbnails": topic_name}).against(brisk_broker.bootstrap)

    own(example(PAGE, "floodmark produce")).run(tmp_path)
    jobs = own(example(PAGE, "Worker(")).replacing({"resizers": topic_name})
    (tmp_path / "jobs.py").write_text(jobs.text)
    work = example(PAGE, "floodmark work").replacing({"floodmark": "exec floodmark"})
    with RunningExample(work, tmp_path, "Resized cat.png") as worker:
        wait_until(lambda: "Resized dog.png" in worker.output())
        assert worker.stop() == 0
    assert "not an image" in own(example(PAGE, "dlq list")).run(tmp_path)
