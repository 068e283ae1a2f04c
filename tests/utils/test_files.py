import errno
import fcntl
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from instep.utils import files


@given(st.lists(st.text("='+-@ a1,\"\n"), min_size=1, max_size=5))
def test_text_reads_back_without_the_spreadsheets_apostrophe(cells):
    files.write_csv(Path("table.csv"), ["index", "text"], enumerate(cells))
    assert [row["text"] for row in files.read_csv(Path("table.csv"))] == cells


def test_work_goes_on_where_the_file_system_has_no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    with files.one_at_a_time(Path()):
        Path("work").touch()
    assert Path("work").exists()
