"""Whatever takes a run's rows as they arrive."""

from collections.abc import Sequence

from stagestorm.record.rows import CallRow, EventRow, RequestRow, ResourceRow, StageRow


class Sink:
    """Override the tables that you want. `at_s` is still on the coordinator's clock."""

    def requests(self, rows: Sequence[RequestRow]) -> None:
        pass

    def stages(self, rows: Sequence[StageRow]) -> None:
        pass

    def events(self, rows: Sequence[EventRow]) -> None:
        pass

    def resources(self, rows: Sequence[ResourceRow]) -> None:
        pass

    def calls(self, rows: Sequence[CallRow]) -> None:
        pass
