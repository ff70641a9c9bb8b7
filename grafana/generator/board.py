"""What every board has: the selectors, the links to the others, and faults as annotations."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as models
from panels import DATASOURCE, Panel
from promql import faults_felt, gauge

_TAG = "stagestorm"


def board(name: str, title: str, description: str, *panels: Panel) -> models.Dashboard:
    """Panels fill rows of 24 columns, in order."""
    built = (
        dashboard.Dashboard(f"Stagestorm / {title}")
        .uid(f"stagestorm-{name}")
        .description(description)
        .tags([_TAG])
        .time("now-5m", "now")
        .refresh("5s")
        .timepicker(dashboard.TimePicker().refresh_intervals(["1s", "2s", "5s", "10s", "1m"]))
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("Boards")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags([_TAG])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(
            dashboard.DatasourceVariable("datasource")
            .label("Data source")
            .type("prometheus")
            .current(models.VariableOption(text="Stagestorm", value="stagestorm-prometheus"))
        )
        .with_variable(
            dashboard.QueryVariable("run")
            .label("Run")
            .description("The name of the run's folder.")
            .datasource(DATASOURCE)
            .query("label_values(stagestorm_run_info, run)")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            # A folder's name starts with its time, so the latest run comes first.
            .sort(models.VariableSort.ALPHABETICAL_DESC)
        )
        .annotation(
            dashboard.AnnotationQuery()
            .name("Faults")
            .datasource(DATASOURCE)
            .enable(True)
            .icon_color("red")
            .expr(
                f"{faults_felt()} * on (fault) group_left (type, aim) "
                + gauge("fault_info", by="fault, type, aim")
            )
            .step("1s")
            .title_format("{{fault}}")
            .text_format("{{type}} on {{aim}}")
        )
    )
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    made = built.build()
    # The SDK's default tucks these away in a menu.
    for control in (*(made.links or ()), *(made.annotations.list_val or ())):
        control.placement = None
    return made
