"""What happened in a run, in a few plain sentences with their evidence."""

from lightning_mi.diagnosis.collapse import CollapseWatch
from lightning_mi.diagnosis.diagnosing import diagnose
from lightning_mi.diagnosis.finding import KINDS, Finding

__all__ = ["KINDS", "CollapseWatch", "Finding", "diagnose"]
