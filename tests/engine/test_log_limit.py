from stagestorm.processes.log_limit import trim_logs


def test_a_long_log_keeps_its_first_and_last_whole_lines_and_its_writer(tmp_path):
    log, short = tmp_path / "actor-0.log", tmp_path / "ray.log"
    short.write_text("brief\n")
    with log.open("ab", buffering=0) as writer:
        for number in range(3000):
            writer.write(b"line %04d\n" % number)
            if number % 1000 == 999:
                trim_logs(tmp_path, most_bytes=500, kept_bytes=25)
        writer.write(b"after\n")
    lines = log.read_text().splitlines()
    assert "left out lines" in lines.pop(2)
    assert lines == ["line 0000", "line 0001", "line 2998", "line 2999", "after"]
    assert short.read_text() == "brief\n"
