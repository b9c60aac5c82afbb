"""Commands that serve scorers or apply them to saved rollouts."""

from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rewardhub.cli import options
from rewardhub.errors import InputError, RewardHubError
from rewardhub.output import json_line, locked, log_as_json, require_empty, write_json_lines
from rewardhub.steps import check_splitter


def serve(
    config: Annotated[
        Path | None, Argument(help="The scorers to hold. Default: math, code, consistency, tfidf.")
    ] = None,
    port: Annotated[int | None, Option(metavar="N", help="Default: 50051; 0 takes a free one.")] = None,
    host: Annotated[str | None, Option(metavar="ADDRESS", help="Default: 127.0.0.1.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen beyond loopback without REWARDHUB_TOKEN.")
    ] = False,
    http_port: Annotated[
        int | None, Option(metavar="N", help="Also answer OpenRLHF and slime, over HTTP on this port.")
    ] = None,
    metrics_port: Annotated[int | None, Option(metavar="N", help="Serve Prometheus metrics on this port.")] = None,
    log_format: Annotated[str | None, Option(metavar="NAME", help="text, or json, which also logs each call.")] = None,
    config_option: Annotated[Path | None, Option("--config", metavar="FILE", help="The same as CONFIG.")] = None,
    added: Annotated[
        list[str] | None,
        Option("--scorer", metavar="NAME", help="Add this scorer, such as your own package.module:Name; repeatable."),
    ] = None,
    prm: options.Prm = None,
    judge_url: options.JudgeUrl = None,
    judge_model: options.JudgeModel = None,
    judge_reference: options.JudgeReference = None,
    dtype: options.Dtype = None,
    cache: options.Cache = None,
    overrides: options.Overrides = None,
) -> None:
    """Run the gRPC reward server."""
    from rewardhub.server import run
    from rewardhub.server.access import Access

    config = config or config_option
    settings = options.server_config(
        None,
        config,
        overrides,
        prm,
        judge_url,
        judge_model,
        judge_reference,
        dtype=dtype,
        cache=cache,
        host=host,
        port=port,
        allow_unauthenticated=allow_unauthenticated or None,
        http_port=http_port,
        metrics_port=metrics_port,
        log_format=log_format,
    )
    is_listed = bool(config and settings.scorers)
    settings.scorers.update({name: {} for name in added or () if name not in settings.scorers})
    if settings.log_format == "json":
        log_as_json()
    access = Access.of(settings)  # before the models, which may take minutes to load
    scorers = settings.load(settings.scorers) if is_listed else settings.load_with_defaults()
    run.serve(scorers, settings, access)


def score(
    file: options.RolloutsFile,
    scorers: options.Scorers,
    out: Annotated[Path | None, Option(metavar="FILE", help="A new file to write to, instead of printing.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on after the rows that --out holds.")] = False,
    columns: options.Column = None,
    server: options.Server = None,
    config: options.Config = None,
    prm: options.Prm = None,
    judge_url: options.JudgeUrl = None,
    judge_model: options.JudgeModel = None,
    judge_reference: options.JudgeReference = None,
    dtype: options.Dtype = None,
    cache: options.Cache = None,
    overrides: options.Overrides = None,
    splitter: options.Splitter = None,
    aggregation: options.Aggregation = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = 3600.0,
    concurrency: options.Concurrency = 32,
) -> None:
    """Print FILE as JSON Lines, with scores.NAME added to each rollout."""
    from rewardhub.data.rollouts import RolloutsFile
    from rewardhub.saved import resume_scoring, score_saved
    from rewardhub.server import connect

    if resume and not out:
        raise InputError("--resume needs --out")
    if out and out.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        raise InputError(f"--out is written as JSON Lines, so name it *.jsonl and not {out.name}")
    splitter = splitter and check_splitter(splitter)
    groups = RolloutsFile(file, options.columns(columns), limit, seed)
    settings = options.server_config(
        server, config, overrides, prm, judge_url, judge_model, judge_reference, groups, dtype=dtype, cache=cache
    )
    with options.data_output() as printed, locked(out) if out else nullcontext(printed) as output:
        if out and out.stat().st_size and not resume:
            raise InputError(f"{out} already exists: choose another --out, or --resume")
        done = resume_scoring(out, groups, scorers) if out and resume else 0
        with connect(server, settings, scorers, timeout=timeout, concurrency=concurrency) as client:
            streams = score_saved(client, scorers, groups, splitter, aggregation, skip=done)
            for saved, *results in zip(islice(groups, done, None), *streams.values(), strict=True):
                output.write(json_line(saved.with_scores(dict(zip(streams, results, strict=True)))))
                output.flush()  # so that an interruption keeps every row before it


def advantages(
    file: options.RolloutsFile,
    scorer: Annotated[str, Option(metavar="NAME", help="Whose saved scores to read.")],
    rule: Annotated[
        str,
        Option(
            metavar="NAME",
            help="outcome, mixed, cliff, teacher, step, step-sum, step-min, asymmetric, or your package.module:Name.",
        ),
    ],
    tokenizer: Annotated[str, Option(metavar="MODEL", help="The policy's tokenizer.")],
    columns: options.Column = None,
    verifier: Annotated[
        str | None, Option(metavar="NAME", help="Take outcomes from these saved scores instead of `correct`.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the rule, such as lambda=0.5.")
    ] = None,
) -> None:
    """Print a scored FILE with token_ids and advantages added. Calls no scorer."""
    from rewardhub.align import Aligner
    from rewardhub.config import read_config
    from rewardhub.credit import make_rule
    from rewardhub.data.rollouts import RolloutsFile
    from rewardhub.pretrained import load_tokenizer
    from rewardhub.saved import with_advantages

    credit_rule = make_rule(rule, read_config(None, overrides or ()))
    groups = RolloutsFile(file, options.columns(columns))
    rows = with_advantages(groups, scorer, credit_rule, Aligner(load_tokenizer(tokenizer)), verifier)
    with options.data_output() as output:
        output.writelines(map(json_line, rows))


def compare(
    file: options.RolloutsFile,
    scorers: options.Scorers,
    out: options.Out,
    columns: options.Column = None,
    server: options.Server = None,
    config: options.Config = None,
    prm: options.Prm = None,
    judge_url: options.JudgeUrl = None,
    judge_model: options.JudgeModel = None,
    judge_reference: options.JudgeReference = None,
    dtype: options.Dtype = None,
    cache: options.Cache = None,
    overrides: options.Overrides = None,
    splitter: options.Splitter = None,
    aggregation: options.Aggregation = None,
    threshold: Annotated[
        float | None, Option(min=0, max=1, metavar="P", help="A step below P is wrong. Default: the PRM's own, or 0.5.")
    ] = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = 3600.0,
    concurrency: options.Concurrency = 32,
) -> None:
    """Measure scorers side by side on labelled rollouts."""
    from rewardhub.compare.comparison import Comparison, labelling_verifier
    from rewardhub.compare.page import comparison_report
    from rewardhub.data.rollouts import RolloutsFile
    from rewardhub.server import connect

    require_empty(out)
    splitter = splitter and check_splitter(splitter)
    groups = list(RolloutsFile(file, options.columns(columns), limit, seed))
    settings = options.server_config(
        server, config, overrides, prm, judge_url, judge_model, judge_reference, groups, dtype=dtype, cache=cache
    )
    needed = [*scorers, *filter(None, map(labelling_verifier, groups))]
    with connect(server, settings, needed, timeout=timeout, concurrency=concurrency) as client:
        comparison = Comparison(client, groups, splitter, threshold, seed)
        out.mkdir(parents=True, exist_ok=True)
        for _ in comparison.run(scorers, aggregation):
            write_json_lines(out / "scored.jsonl", comparison.scored_rows())  # kept, should a later scorer fail
    report = comparison.report() | {"file": file}
    print(comparison_report(report, comparison.shown_groups()).write(out / "compare", report))
    if not report["compared_groups"]:
        raise RewardHubError("no group was scored by every scorer, so nothing could be compared")
