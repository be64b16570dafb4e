"""Pictures of studies and plans. See docs/reports.md."""

from lanista.report.plan_page import timeline
from lanista.report.tensorboard import TensorBoard
from lanista.report.writing import write

__all__ = ["TensorBoard", "timeline", "write"]
