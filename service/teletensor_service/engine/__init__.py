"""One engine for each device: handle tables, storage, the planner and the executor. It knows no protocol."""

from .executor import Engine
from .marks import explained
from .messages import Close, Job, Lapse, Mark, Message, Open, Outcome, Report

__all__ = ["Close", "Engine", "Job", "Lapse", "Mark", "Message", "Open", "Outcome", "Report", "explained"]
