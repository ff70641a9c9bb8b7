from stagestorm.record import events
from stagestorm.stages import events as public


def test_the_pipelines_events_have_the_names_that_the_stages_document():
    documented = {name: value for name, value in vars(public).items() if name.isupper()}
    assert documented
    assert documented.items() <= vars(events).items()
