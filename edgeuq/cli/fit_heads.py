"""The subcommands of `fit` that add a method. They differ only in their help and options."""

from typing import Any

import click

from edgeuq.cli import options
from edgeuq.cli.command import Command
from edgeuq.cli.options import stores_a_fit
from edgeuq.cli.terminal import print_table, progress, size_text

_ROWS = "TRAIN holds labelled rows, such as those that the model was trained on. Needs PyTorch."
_OOD = "Rows unlike TRAIN, on which a Dirichlet is to be flat."


def _command(method: str, summary: str, *own_options: options.Decorator) -> click.Command:
    def run(**arguments: Any) -> None:
        from edgeuq.fit import fit_head

        with progress() as show:
            fitted = fit_head(method, on_progress=show, **arguments)
        figures = f"{fitted.of_head:.4g}, against the model's {fitted.of_model:.4g}"
        print_table(
            [
                ("fitted on", f"{fitted.rows:,} rows"),
                ("held out", f"{fitted.held_out_rows:,} rows"),
                (f"their {fitted.metric}", figures),
                ("measures", ", ".join(fitted.measures).replace("_", "-") or "none"),
                ("size", size_text(fitted.size)),
            ],
            title=f"--method {method}",
        )

    callback = options.stacked(
        click.argument("data", metavar="TRAIN", type=options.PATH),
        *own_options,
        click.option(
            "--holdout",
            type=options.PATH,
            help="Stop training by these rows, best new to the model. Default: a part of TRAIN.",
        ),
        click.option("--seed", default=0, show_default=True, help="Seeds the training."),
        stores_a_fit,
    )(run)
    return click.command(method, cls=Command, help=f"{summary}\n\n{_ROWS}")(callback)


HEAD_COMMANDS = (
    _command(
        "ensemble",
        "Add an ensemble of heads on the one encoder.",
        click.option("--members", type=int, help="How many heads. Default: 10."),
        click.option(
            "--no-anchor",
            "anchored",
            flag_value=False,
            default=True,
            help="Do not pull each member toward its own draw from the prior.",
        ),
        click.option(
            "--output-kind",
            metavar="KIND",
            help="logits (the default) or dirichlet for classes; gaussian (the default), value "
            "or quantiles:Q,Q,... for a number.",
        ),
        click.option("--ood", type=options.PATH, help=_OOD),
    ),
    _command("laplace", "Add a Laplace posterior over the last layer."),
    _command("bbb", "Add a last layer trained by Bayes by backprop."),
    _command(
        "prior",
        "Add a prior network, which gives a Dirichlet over classes.",
        click.option("--ood", type=options.PATH, required=True, help=_OOD),
    ),
    _command("gaussian", "Add a head that predicts a mean and a variance."),
    _command(
        "quantile",
        "Add a head that predicts quantiles.",
        click.option(
            "--levels",
            metavar="Q,Q,...",
            callback=lambda context, option, text: None if text is None else text.split(","),
            help="Default: 0.05,0.5,0.95.",
        ),
    ),
)
