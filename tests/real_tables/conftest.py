import pytest

from tests.real_tables.machines import FAILS, TRAIN, as_categories, encoded


@pytest.fixture(scope="session", params=["own categories", "a pipeline"])
def fitted(request):
    import lightgbm

    model = lightgbm.LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1)
    if request.param == "a pipeline":
        return encoded(model).fit(TRAIN, FAILS), TRAIN
    return model.fit(as_categories(TRAIN), FAILS), as_categories(TRAIN)


@pytest.fixture
def bundle(fitted, export_once, copy_of):
    arguments = {"source": fitted[0], "example": fitted[1], "labels": "ok,fails"}
    return copy_of(export_once(f"table-{type(fitted[0]).__name__}", lambda: arguments))
