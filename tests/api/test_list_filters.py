import pytest

FILTER_VALUES = {"status": "failed", "queue": "default", "task_name": "api.echo", "replayed": "false"}
SUPPORTED_FILTERS = {
    "jobs": {"status", "queue", "task_name"},
    "workflows": {"status"},
    "dlq": {"queue", "task_name", "replayed"},
    "cron": {"task_name"},
}


@pytest.mark.parametrize("path", SUPPORTED_FILTERS)
def test_list_with_unsupported_filter_gets_400_naming_it(api, path):
    for name, value in FILTER_VALUES.items():
        if name in SUPPORTED_FILTERS[path]:
            api.get(path, 200, **{name: value})
        else:
            assert f"{name}: this filter does not apply" in str(api.get(path, 400, **{name: value}))
