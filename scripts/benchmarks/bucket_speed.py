"""Measures streaming from a real S3 server that a proxy puts 30 ms away.

The server and the proxy get half of the cores, and every contender gets the others. Each figure is
from a new process with an empty cache. It needs Linux, and ten times --gigabytes of free disk.

A rate counts from the first batch, so it flatters whoever has buffered rows by then: `datasets`
has a row group of up to ten files, and jaxdata up to a window. The whole run's time is shown too.

Example:
  python scripts/benchmarks/bucket_speed.py --jpeg=imagenet/train --weed=weed --peer_python=python
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from buckets import seaweed, shards
from buckets.proxy import Proxy
from contenders import inputs
from PIL import Image

import jaxdata as jd
from jaxdata.cli import common
from jaxdata.data.source import columns_of
from jaxdata.writing.packing import pack

FLAGS = flags.FLAGS
flags.DEFINE_string("jpeg", None, "Class folders of JPEG files.", required=True)
flags.DEFINE_string("weed", "weed", "The SeaweedFS program.")
flags.DEFINE_string(
    "peer_python", None, "A Python with litdata, webdataset, torchvision, datasets and s3fs."
)
flags.DEFINE_string("work", None, "A folder that keeps the data for another run.")
flags.DEFINE_float("gigabytes", 5.2, "The size of the data.", lower_bound=0.01)
flags.DEFINE_float("latency", 0.03, "Seconds added to each request.", lower_bound=0)
flags.DEFINE_float("seconds", 30.0, "Length of a run that is not an epoch.", lower_bound=0.01)
flags.DEFINE_list("workers", ["1"], "The numbers of worker processes to try for the peers.")
flags.DEFINE_integer("rounds", 3, "Measurements of each rate.", lower_bound=1)
flags.DEFINE_integer("shards", 10240, "How many shards the check `shards` has.", lower_bound=2)
flags.DEFINE_list("checks", "host,faults,rates,parquet,records,shards", "What to measure.")
flags.DEFINE_list("skip", [], "Leaves out the rates whose names have any of these words.")

CORES = sorted(os.sched_getaffinity(0))
CONTENDERS = Path(__file__).with_name("contenders")
SHARD_ROWS, PARQUET_ROWS, BATCH = 1000, 4000, 128
SHUFFLES = {"global": None, "lanes": {"block": 32, "window": 64, "lanes": 32}}
# A block has to span some pages or row groups where no index tells the rows' own places.
SHUFFLES["lanes of pages"] = {"block": 80, "window": 16, "lanes": 16}
SHUFFLES["lanes of row groups"] = {"block": 500, "window": 4, "lanes": 4}
RECORDS = {"image_key": "image/encoded", "label_key": "image/class/label", "first_label": 1}
# No client may look for a metadata server or for a newer version of itself.
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "LITDATA_DISABLE_VERSION_CHECK": "1"}
OFFLINE |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1")


class Bench:
    """The data in `work`, its copy on the server at `port`, and the proxy to that."""

    def __init__(self, work: Path, port: int, proxy: Proxy) -> None:
        self.work, self.cache = work, work / "cache"
        self.s3, self.proxy = seaweed.client(port), proxy
        self.photos = shards.photos_in(Path(FLAGS.jpeg))
        self.rows = int(FLAGS.gigabytes * 1e9 / np.mean([len(x) for x, _ in self.photos]))
        self.limit = int(FLAGS.gigabytes * 1e9 / 5)

    def data(self, name: str) -> Path:
        """Makes and uploads one form of the data, unless an earlier run has."""
        if not (done := self.work / f"{name}.done").exists():
            shutil.rmtree(folder := self.work / name, ignore_errors=True)
            getattr(self, f"_make_{name}")(folder)
            if name != "records":
                shards.upload(self.s3, folder)
            done.touch()
        return self.work / name

    def _make_tars(self, folder: Path) -> None:
        shards.write_tars(self.photos, self.rows, SHARD_ROWS, folder)
        _index(folder, {})

    def _make_records(self, folder: Path) -> None:
        shards.write_tfrecords(self.photos, self.rows, SHARD_ROWS, folder)
        _index(folder, RECORDS)

    def _make_many(self, folder: Path) -> None:
        small = [(_shrunk(data), label) for data, label in self.photos]
        shards.write_tars(small, 2 * FLAGS.shards, 2, folder)
        _index(folder, {})

    def _make_pack(self, folder: Path) -> None:
        pack(jd.load(FLAGS.jpeg), self.work / "once", max_side=500, quality=90)
        once = jd.load(self.work / "once")
        row_bytes = columns_of(once)["image"][0].records.length.mean()  # type: ignore[attr-defined]
        jd.save(once.subset(np.arange(int(FLAGS.gigabytes * 1e9 / row_bytes)) % len(once)), folder)

    def _make_new_parquet(self, folder: Path) -> None:
        shards.write_parquet(self.photos, self.rows, PARQUET_ROWS, folder, is_old=False)

    def _make_old_parquet(self, folder: Path) -> None:
        shards.write_parquet(self.photos, self.rows, PARQUET_ROWS, folder, is_old=True)

    def _make_chunks(self, folder: Path) -> None:
        command = [FLAGS.peer_python, CONTENDERS / "with_streamers.py", self.data("tars"), folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def run(self, module: str, function: str, limits: dict | None = None, **options: Any) -> dict:
        """Runs a contender with an empty cache. The result includes the proxy's counts."""
        shutil.rmtree(self.cache, ignore_errors=True)
        self.cache.mkdir()
        os.sync()
        limits = {
            "cores": CORES[: max(len(CORES) // 2, 1)],
            "seconds": FLAGS.seconds,
            **(limits or {}),
        }
        is_peer = module in ("with_streamers", "with_datasets")
        python = FLAGS.peer_python if is_peer else sys.executable
        arguments = map(json.dumps, ({"batch_size": BATCH} | options, limits))
        self.proxy.requests = self.proxy.faults = self.proxy.bytes = 0
        done = subprocess.run(
            [python, CONTENDERS / "cold.py", module, function, *arguments],
            capture_output=True,
            text=True,
            env=os.environ
            | {
                "JAX_PLATFORMS": "cpu",
                "JAXDATA_CACHE": str(self.cache),
                "HF_HOME": str(self.cache),
            },
        )
        if not done.stdout:
            raise RuntimeError(f"{function} failed:\n{done.stderr[-3000:]}")
        counts = {name: getattr(self.proxy, name) for name in ("requests", "faults", "bytes")}
        return json.loads(done.stdout) | counts | {"cache": _size(self.cache.rglob("*"))}

    def ours(self, name: str, where: str, shuffle: str, **more: Any) -> dict:
        """Runs jaxdata on one form of the data, from the "disk" or the "bucket"."""
        spec, options = str(self.data(name)), dict[str, Any](RECORDS if name == "records" else {})
        if where == "bucket":
            spec = f"s3://{seaweed.BUCKET}/{name}"
            options = {
                "storage_options": seaweed.options(self.proxy.port),
                "cache_bytes": self.limit,
            }
        else:
            inputs.warm(self.data(name))
        blocks = SHUFFLES[shuffle]
        return self.run(
            "with_jaxdata", "streamed", spec=spec, options=options, blocks=blocks, **more
        )

    def one_host(self, name: str, where: str, shuffle: str, start: int) -> dict:
        """Runs host 5 of 32 from `start` to the end of the epoch."""
        host = {"process_index": 5, "process_count": 32, "start": start}
        limits = {"seconds": 1e9, "digest": True}
        return self.ours(name, where, shuffle, batch_size=1024, host=host, limits=limits)


def check_host(bench: Bench) -> None:
    bench.limit //= 16  # Less than the host's rows.
    for name, shuffle, resumed in [
        (n, s, r) for n in ("tars", "pack") for s in ("global", "lanes") for r in (0, 1)
    ]:
        source = jd.load(bench.data(name))
        start, blocks = resumed * len(source) // 2048, SHUFFLES[shuffle]
        local, remote = (
            bench.one_host(name, where, shuffle, start) for where in ("disk", "bucket")
        )
        order = jd.BlockShuffle(**blocks) if blocks else True
        labels = jd.Pipeline(source.select("label"), batch_size=1024, shuffle=order, epochs=1)
        stream = labels.as_numpy(start=start, process_index=5, process_count=32)
        rows = np.concatenate([batch["_index"][batch["_mask"]] for batch in stream])
        own = columns_of(source)["image"][0].records.length[rows].sum()  # type: ignore[attr-defined]
        print(
            f"Host 5 of 32, {name}, {shuffle} shuffle, from step {start}: "
            f"{remote['bytes'] / own:.3f}x its {own / 1e6:.0f} MB, with the index, "
            f"in {remote['requests']} requests; the cache has "
            f"{remote['cache']:,} of {bench.limit:,} bytes; first batch after "
            f"{remote['first_batch_seconds']:.1f} s against {local['first_batch_seconds']:.1f} s; "
            f"{_compared(remote, local)}"
        )
    bench.limit *= 16


def check_faults(bench: Bench) -> None:
    local = bench.one_host("tars", "disk", "global", 0)
    bench.proxy.fault_share = 0.05
    remote = bench.one_host("tars", "bucket", "global", 0)
    bench.proxy.fault_share = 0
    spoiled = f"{remote['faults']} of {remote['requests']} requests"
    print(f"With {spoiled} failed, stalled or cut: {_compared(remote, local)}")


def check_rates(bench: Bench) -> None:
    # Over a whole epoch, all that is fetched ahead is also used.
    epoch = {"host": {}, "limits": {"seconds": 1e9}}
    forms = [("disk", "lanes", epoch), ("bucket", "lanes", epoch), ("bucket", "global", {})]
    runs: dict[str, Any] = {
        f"{name} from the {where}, {shuffle}": (bench.ours, (name, where, shuffle), more)
        for name in ("tars", "pack")
        for where, shuffle, more in forms
    }
    server = seaweed.options(bench.proxy.port)
    for workers in map(int, FLAGS.workers) if FLAGS.peer_python else ():
        last = len(list(bench.data("tars").glob("*.tar"))) - 1
        urls = f"{server['endpoint_url']}/{seaweed.BUCKET}/tars/{{00000..{last:05}}}.tar"
        chunks = {"url": f"s3://{seaweed.BUCKET}/{bench.data('chunks').name}", "server": server}
        peers: dict[str, Any] = {
            "web_dataset": {"urls": urls},
            "lit_data": chunks | {"cache": str(bench.cache)},
        }
        for peer, given in peers.items():
            call = (bench.run, ("with_streamers", peer), given | {"workers": workers})
            runs[f"{peer}, {workers} workers"] = call
    _race(runs)


def check_parquet(bench: Bench) -> None:
    """Parquet as `datasets` writes it now and as it once did. Only the disk's has an index."""
    epoch = {"host": {}, "limits": {"seconds": 1e9}}
    runs: dict[str, Any] = {}
    for name, lanes in ("new_parquet", "lanes of pages"), ("old_parquet", "lanes of row groups"):
        forms = [("disk", lanes, epoch), ("bucket", lanes, epoch)]
        forms += [("disk", "global", {}), ("bucket", "global", {})]
        # The upload comes first, so the bucket has no index. It saves each local run a scan.
        if not ((folder := bench.data(name)) / ".jaxdata-index").exists():
            _index(folder, {})
        for where, shuffle, more in forms:
            runs[f"{name} from the {where}, {shuffle}"] = (bench.ours, (name, where, shuffle), more)
        files = [f"s3://{seaweed.BUCKET}/{name}/{x.name}" for x in sorted(folder.glob("*.parquet"))]
        given = {"files": files, "server": seaweed.options(bench.proxy.port)}
        # That is none, or two for each of its cores.
        for workers in (0, max(len(CORES), 2)) if FLAGS.peer_python else ():
            call = (bench.run, ("with_datasets", "streamed"), given | {"workers": workers})
            runs[f"{name} with datasets, {workers} workers"] = call
    _race(runs)


def check_records(bench: Bench) -> None:
    pattern = {"pattern": f"{bench.data('records')}/*.tfrecord"}
    ours: Any = (bench.ours, ("records", "disk", "global"), {})
    theirs = (bench.run, ("with_tfdata", "imagenet"), pattern)  # Our turn has warmed the files.
    _race({"TFRecords in place": ours, "tf.data": theirs})


def check_shards(bench: Bench) -> None:
    for where in ("disk", "bucket"):
        found = bench.ours("many", where, "global", limits={"seconds": 0})
        print(
            f"{FLAGS.shards} shards from the {where}: first batch after "
            f"{found['first_batch_seconds']:.1f} s, with {found['peak_mb']:.0f} MB at most"
        )


def _race(runs: dict[str, Any]) -> None:
    runs = {name: run for name, run in runs.items() if not any(x in name for x in FLAGS.skip)}
    rounds: list[dict] = [{} for _ in range(FLAGS.rounds)]
    for found, (name, (call, args, kwargs)) in itertools.product(rounds, runs.items()):
        found[name] = call(*args, **kwargs)
        print(f"  {name}: {found[name]['per_second']:.0f}", file=sys.stderr)
    for name in runs:
        rates = [found[name]["per_second"] for found in rounds]
        last = rounds[-1][name]
        print(
            f"{name}: {statistics.median(rates):.0f} images/s ({min(rates):.0f} to "
            f"{max(rates):.0f}), {last['requests'] / last['batches'] / BATCH:.3f} requests and "
            f"{last['bytes'] / last['batches'] / BATCH:,.0f} bytes an image; first batch after "
            f"{last['first_batch_seconds']:.1f} s, and all {last['batches']} after "
            f"{last['seconds']:.1f} s"
        )


def _compared(remote: dict, local: dict) -> str:
    if (remote["digest"], remote["batches"]) != (local["digest"], local["batches"]):
        raise RuntimeError("The batches from the bucket differ from the local ones.")
    return f"all {local['batches']} batches equal the local ones"


def _index(folder: Path, options: dict) -> None:
    flags = [f"--data={folder}", f"--options={json.dumps(options)}"]
    subprocess.run(
        [sys.executable, "-m", "jaxdata", "index", *flags], check=True, stdout=sys.stderr
    )


def _shrunk(data: bytes) -> bytes:
    image, out = Image.open(io.BytesIO(data)).convert("RGB"), io.BytesIO()
    image.thumbnail((192, 192))
    image.save(out, "JPEG")
    return out.getvalue()


def _size(paths: Any) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def main(_: list[str]) -> None:
    os.environ.update(OFFLINE)
    with common.reported("bucket_speed"), contextlib.ExitStack() as stack:
        work = Path(FLAGS.work or stack.enter_context(tempfile.TemporaryDirectory())).absolute()
        os.environ["JAXDATA_CACHE"] = str(work / "own-cache")
        os.sched_setaffinity(0, CORES[len(CORES) // 2 :])  # The server and the proxy inherit it.
        port = stack.enter_context(seaweed.running(FLAGS.weed, work / "server"))
        bench = Bench(work, port, stack.enter_context(Proxy(port, FLAGS.latency)))
        os.sched_setaffinity(0, CORES)
        for name in FLAGS.checks:
            globals()[f"check_{name}"](bench)


if __name__ == "__main__":
    app.run(main)
