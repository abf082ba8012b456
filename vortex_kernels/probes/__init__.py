"""Measures what a GPU can do for a warp-specialised attention pipeline. Start with `report()`."""

from vortex_kernels.probes.geometry import Geometry
from vortex_kernels.probes.pipeline import (
    launch_handoff_probe,
    launch_mbarrier_handoff_probe,
    launch_register_probe,
    launch_tensor_issue_probe,
    probe_kernel_attributes,
)
from vortex_kernels.probes.results import AttentionCeiling, KernelUse, Measurement, Report
from vortex_kernels.probes.survey import report

__all__ = [
    "AttentionCeiling",
    "Geometry",
    "KernelUse",
    "Measurement",
    "Report",
    "launch_handoff_probe",
    "launch_mbarrier_handoff_probe",
    "launch_register_probe",
    "launch_tensor_issue_probe",
    "probe_kernel_attributes",
    "report",
]
