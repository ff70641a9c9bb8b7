def test_the_two_demos_differ_only_in_the_variant(ready_plan):
    plans = [ready_plan("demo"), ready_plan("demo-fragile")]
    assert [plan.pop("name") for plan in plans] == ["demo", "demo-fragile"]
    assert [plan["target"]["args"].pop("variant") for plan in plans] == ["hardened", "fragile"]
    assert len({plan.pop("description") for plan in plans}) == 2
    assert plans[0] == plans[1]
