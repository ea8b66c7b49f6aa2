"""Compiled programs: `definition` is what a client sends, `blueprint` plans it once, and `replay` runs the plan.

`fallback` runs a call that meets an error.
"""

from .interpreter import ProgramInterpreter

__all__ = ["ProgramInterpreter"]
