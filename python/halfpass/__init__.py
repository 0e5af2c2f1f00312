"""A mixed-precision compiler for training programs.

Keyword arguments are the command's flags, with underscores. `halfpass.torch` takes PyTorch models, and
`halfpass.paddle` Paddle's own programs.
"""

from ._audit import AuditReport, ModeReport, audit
from ._events import Warning
from ._native import VERSION as __version__
from ._native import Error
from ._options import Policy
from ._program import Program, RewriteReport, Variable, load, rewrite
from ._session import Evaluation, Session, StepResult
from ._tensors import read_tensors, write_tensors

__all__ = [
    "AuditReport",
    "Error",
    "Evaluation",
    "ModeReport",
    "Policy",
    "Program",
    "RewriteReport",
    "Session",
    "StepResult",
    "Variable",
    "Warning",
    "__version__",
    "audit",
    "load",
    "read_tensors",
    "rewrite",
    "write_tensors",
]
