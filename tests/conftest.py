import os
import shutil

import pytest
import torch
from helpers import noisy_rows, write_table
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FASTNOISY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def s3(private_cache):
    from s3_server import s3_server

    with pytest.MonkeyPatch.context() as patch, s3_server() as server:
        patch.setattr("fastnoisy.storage.urls.PAUSES", (0, 0))
        patch.setattr("fastnoisy.storage.locks.HEARTBEAT", 0.3)
        yield server


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data set of 4 classes: 70 training samples in 2 shards, 13 for val and 21 for test."""
    for library in ("simplejpeg", "pydantic"):
        pytest.importorskip(library)
    import fastnoisy

    folder = tmp_path_factory.mktemp("shared")
    fastnoisy.shard(write_table(folder / "source", noisy_rows()), folder / "data", samples_per_shard=40)
    return folder / "data"


@pytest.fixture(scope="session")
def pretrained_model(tmp_path_factory):
    """The name under which timm loads a small network's saved weights. Random ones tell our colours apart."""
    import timm
    from timm.models._hub import save_for_hf

    folder = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    save_for_hf(
        timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}),
        folder,
        safe_serialization=True,
    )
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    """Headless Chromium. `downloads` is where it saves files."""
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options, downloads = webdriver.ChromeOptions(), tmp_path_factory.mktemp("downloads")
    options.binary_location = shutil.which("chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [
        *quiet.split(),
        "disable-sync",
        "disable-smooth-scrolling",  # or a click races the scroll that a key has started
        "window-size=1280,900",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.downloads = downloads
        yield driver
