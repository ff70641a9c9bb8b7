"""Parts for agents."""

from stagestorm.stages._agents.calibration import calibration_error
from stagestorm.stages._agents.escalation import EscalationStage
from stagestorm.stages._agents.watchdog import AgentWatchdog, WatchedToolRegistry

__all__ = ["AgentWatchdog", "EscalationStage", "WatchedToolRegistry", "calibration_error"]
