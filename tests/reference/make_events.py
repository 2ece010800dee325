"""Writes tests/fixtures/events.tfrecord with TensorBoard's own messages and framing."""

from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def main() -> None:
    scalars = {"train/loss": 1.25, "eval/loss": -3.0}
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    events = [
        Event(wall_time=1000.5, file_version="brain.Event:2"),
        Event(wall_time=1000.5, session_log=SessionLog(status=SessionLog.START)),
        Event(wall_time=1001.25, step=300, summary=Summary(value=values)),
    ]
    with (Path(__file__).parents[1] / "fixtures/events.tfrecord").open("wb") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())


if __name__ == "__main__":
    main()
