"""Log rows and previews as TensorBoard records.

tensorboardX's own writer would open files itself. These bytes go through our storage instead.
"""

import html
import re
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData, SessionStartInfo
from tensorboardX.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboardX.proto.tensor_pb2 import TensorProto
from tensorboardX.proto.tensor_shape_pb2 import TensorShapeProto
from tensorboardX.record_writer import masked_crc32c

from unbroken.run.layout import TENSORBOARD
from unbroken.run.log_format import Row, plotted
from unbroken.samples import Clips, Images, Samples, Texts
from unbroken.samples.kinds import visible
from unbroken.settings.text import show_value

_MAX_CLIPS = 16  # each takes a card of the audio panel


def file_of(attempt: int) -> str:
    return f"{TENSORBOARD}/events.out.tfevents.{attempt:010d}.unbroken"


def opening(first_step: int) -> bytes:
    """A file's first records. They make TensorBoard hide earlier files from `first_step` on."""
    restart = SessionLog(status=SessionLog.START)
    return _record(file_version="brain.Event:2") + _record(step=first_step, session_log=restart)


def hyperparameters(settings: Mapping[str, Any]) -> bytes:
    """With no list of metrics, the HParams tab offers all scalars, and the keys of all runs."""
    start = SessionStartInfo(start_time_secs=time.time())
    for key, value in settings.items():
        if isinstance(value, bool):
            start.hparams[key].bool_value = value
        elif isinstance(value, int | float):
            start.hparams[key].number_value = value
        elif value is not None:
            start.hparams[key].string_value = show_value(value)
    content = HParamsPluginData(session_start_info=start).SerializeToString()
    metadata = SummaryMetadata(plugin_data={"plugin_name": "hparams", "content": content})
    summary = Summary.Value(tag="_hparams_/session_start_info", metadata=metadata)
    return _record(summary=Summary(value=[summary]))


def scalars(row: Row) -> bytes:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in plotted(row).items()]
    return _record(step=row["step"], summary=Summary(value=values)) if values else b""


def preview(step: int, samples: Samples, files: Mapping[str, bytes]) -> bytes:
    """`files` are the preview's own, so that no picture is encoded twice."""
    values = []
    if isinstance(samples, Images):
        values.append(_picture(files[".png"]))
    if isinstance(samples, Clips):
        values += [_clip(samples, index) for index in range(min(len(samples.items), _MAX_CLIPS))]
    columns = [samples.captions] if samples.captions else []
    if isinstance(samples, Texts):
        values.append(_table("preview/text", [*columns, samples.items]))
    elif columns:
        values.append(_table("preview/captions", columns))
    return _record(step=step, summary=Summary(value=values))


def _picture(png: bytes) -> Summary.Value:
    width, height = struct.unpack(">II", png[16:24])
    image = Summary.Image(width=width, height=height, encoded_image_string=png)
    return Summary.Value(tag="preview", image=image)


def _clip(clips: Clips, index: int) -> Summary.Value:
    frames, channels = clips.items[index].shape
    audio = Summary.Audio(
        sample_rate=clips.sample_rate,
        num_channels=channels,
        length_frames=frames,
        encoded_audio_string=clips.encode_item(index),
        content_type="audio/wav",
    )
    return Summary.Value(tag=f"preview/{index:03d}", audio=audio)


def _table(tag: str, columns: Sequence[Sequence[str]]) -> Summary.Value:
    """A numbered row for each sample."""
    rows = [(str(number), *row) for number, row in enumerate(zip(*columns, strict=True))]
    cells = [_paragraph(cell).encode() for row in rows for cell in row]
    shape = TensorShapeProto(dim=[{"size": len(rows)}, {"size": len(rows[0])}])
    tensor = TensorProto(dtype="DT_STRING", tensor_shape=shape, string_val=cells)
    metadata = SummaryMetadata(plugin_data={"plugin_name": "text"})
    return Summary.Value(tag=tag, tensor=tensor, metadata=metadata)


def _paragraph(text: str) -> str:
    """The text panel renders Markdown, but not inside an HTML block. A <pre> would not wrap."""
    escaped = html.escape(visible(text).expandtabs(4), quote=False)
    indented = re.sub(r"(?<![^ \n]) ", "&nbsp;", escaped)
    return "<p>" + indented.replace("\n", "<br>") + "</p>"


def _record(**fields: Any) -> bytes:
    event = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))
