"""Prints what TensorBoard shows for a log folder, as JSON: `{tag: [[step, value], ...]}`.

Usage: scalars.py FOLDER

Values that JSON lacks are the strings "nan", "inf" and "-inf".
"""

import json
import math
import sys

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray


def point(event):
    value = make_ndarray(event.tensor_proto).item()
    return [event.step, value if math.isfinite(value) else str(value)]


# A size of 0 keeps every point.
log = EventAccumulator(sys.argv[1], tensor_size_guidance={"scalars": 0}).Reload()
print(
    json.dumps(
        {tag: [point(event) for event in log.Tensors(tag)] for tag in log.PluginTagToContent("scalars")}
    )
)
