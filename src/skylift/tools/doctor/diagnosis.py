"""Checks of the installed packages and drivers. Each fault comes with its fix."""

from skylift.devices.compatibility import Finding, accelerator_findings, version_tuple
from skylift.devices.installed import System

LEAST = {"torch": "2.7.1", "transformers": "5.17", "peft": "0.21"}


def diagnose(system: System) -> list[Finding]:
    findings = [Finding("ok", "Python", ".".join(map(str, system.python)))]
    for name, least in LEAST.items():
        version = system.packages.get(name)
        if version and version_tuple(version, 3) >= version_tuple(least, 3):
            findings.append(Finding("ok", name, version))
        else:
            text = f"{version} is older than {least}" if version else "is not installed"
            findings.append(Finding("fault", name, text, f"pip install '{name}>={least}'"))
    return findings + accelerator_findings(system)
