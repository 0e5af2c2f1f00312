"""Holds halfpass.paddle against Paddle itself: paddle_cases.py FOLDER CASE...

FOLDER/failures.json gets each case's traceback, or null.
"""

import contextlib
import functools
import json
import os
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn, static
from paddle.utils import unique_name

import halfpass as hp
import halfpass.paddle as hpp

PAGE = Path(__file__).resolve().parents[2] / "docs/python-paddle.md"
IS_PIR = isinstance(static.Program(), paddle.pir.Program)
# The CPU build has half kernels for an embedding, and for none of the other layers.
ON_CPU = {"keep_half": "lookup_table_v2", "keep_fp32": ["matmul_v2", "elementwise_add", "batch_norm"]}
LAYERS = {
    "embedding": lambda: nn.Embedding(10, 4),
    "fc1": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.BatchNorm1D(4),
    "fc2": lambda: nn.Linear(4, 4),
}
BATCH = {"ids": np.array([3, 1, 4, 1, 5, 9, 2, 6], "int64")}


class Net(nn.Layer):
    """Its two linear layers have one shape, so nothing but the result shows if they are swapped."""

    def __init__(self, backwards=False):
        super().__init__()
        for name in reversed(LAYERS) if backwards else LAYERS:
            setattr(self, name, LAYERS[name]())
        self.tied = self.fc1

    def forward(self, ids):
        return self.tied(self.fc2(self.norm(self.fc1(self.embedding(ids)))))


def loss_of(output):
    return output.square().mean()


def pretrained(backwards=True, others=0):
    """A dygraph model as another process would name it, with the same values whatever its order."""
    with unique_name.guard():
        for _ in range(others):
            nn.Linear(4, 4)
        net = Net(backwards)
    random = np.random.default_rng(0)
    for key, tensor in sorted(net.state_dict().items()):
        tensor.set_value(random.uniform(0.5 if "variance" in key else -1, 1, tensor.shape).astype("float32"))
    return net


def trained(net, rate=0.1, steps=3):
    optimizer, losses = paddle.optimizer.SGD(rate, parameters=net.parameters()), []
    for _ in range(steps):
        loss = loss_of(net(paddle.to_tensor(BATCH["ids"])))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
        if not isinstance(rate, float):
            rate.step()
    return losses


@contextlib.contextmanager
def static_mode():
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


class Built:
    """`Net` as a static program. With `rate=None` it has no backward pass."""

    def __init__(self, rate=0.1, backwards=False, then=lambda net: None):
        self.main, self.startup = static.Program(), static.Program()
        with static_mode(), static.program_guard(self.main, self.startup), unique_name.guard():
            self.net = Net(backwards)
            then(self.net)
            self.output = self.net(static.data("ids", [-1], "int64"))
            self.loss = loss_of(self.output)
            if rate is not None:
                paddle.optimizer.SGD(rate).minimize(self.loss)
        self.keys = hpp.keys_of(self.net)

    def rewrite(self, **options):
        return hpp.rewrite(self.main, self.startup, **{"dtype": "fp16", "init_scale": 8, **ON_CPU, **options})

    def load(self):
        return hpp.load(self.main, self.startup)


def run(program, feed=None, fetch=()):
    with static_mode():
        return static.Executor(paddle.CPUPlace()).run(program, dict(feed or {}), list(fetch))


def start(pair, state, keys):
    run(pair[1])
    hpp.set_weights(pair[0], hpp.from_state_dict(pair[0], state, keys))
    return pair[0]


def step(main):
    return run(main, BATCH, [hpp.describe(main).loss])[0].item()


def arrays(net):
    return {key: tensor.numpy() for key, tensor in net.state_dict().items()}


def assert_states(state, net, tolerance=0.0):
    assert state.keys() == net.state_dict().keys()
    for key, value in arrays(net).items():
        assert state[key].dtype == np.float32
        assert_allclose(state[key], value, rtol=0, atol=tolerance, err_msg=key)


@contextlib.contextmanager
def refused(*phrases):
    try:
        yield
    except hp.Error as error:
        assert all(phrase in str(error) for phrase in phrases), error
        assert tempfile.gettempdir() not in str(error), error
    else:
        raise AssertionError(f"nothing was refused with {phrases}")


@contextlib.contextmanager
def warned(*phrases):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (text,) = [str(it.message) for it in caught if it.category is hp.Warning]
    assert all(phrase in text for phrase in phrases), text


def export(net):
    paddle.jit.save(net, "export", [static.InputSpec([None], "int64", "ids")])
    return hp.load("export.json" if IS_PIR else "export.pdmodel")


def case_a_rewritten_program_trains_as_dygraph_does():
    built, net = Built(), pretrained()
    before = str(built.main), str(built.startup)
    pair = built.rewrite(outputs=[built.output])
    assert type(pair) is tuple and {type(it) for it in pair} == {type(built.main)}
    assert (str(built.main), str(built.startup)) == before
    main, about = start(pair, net, built.keys), hpp.describe(pair[0])
    assert about.inputs == ["ids"] and about.report.target == "paddle"
    ((weight, master),) = about.report.masters
    assert np.array(static.global_scope().find_var(weight).get_tensor()).dtype == np.float16
    # Only the master has these bits.
    assert_states(hpp.to_state_dict(main, built.keys), net)

    output, loss = run(main, BATCH, [*about.outputs, about.loss])
    assert output.dtype == np.float32
    assert_allclose(output, pretrained()(paddle.to_tensor(BATCH["ids"])).numpy(), atol=5e-3)
    assert_allclose([loss.item(), step(main), step(main)], trained(net), rtol=3e-3)
    assert_states(hpp.to_state_dict(main, built.keys), net, 3e-3)


def case_a_scheduler_goes_on_working():
    def scheduler():
        return paddle.optimizer.lr.PiecewiseDecay([1, 2], [0.0, 0.2, 0.05])

    rate = scheduler()
    built, losses = Built(rate), []
    main = start(built.rewrite(), pretrained(), built.keys)
    for _ in range(4):
        losses.append(step(main))
        rate.step()
    assert_allclose(losses, trained(pretrained(), scheduler(), 4), rtol=3e-3)
    with refused("scheduler", "`lr`"):
        built.rewrite(lr=0.5)
    with warned("set_lr"):
        built.load()


def case_an_added_optimizer_leaves_frozen_weights_alone():
    def freeze(net):
        net.fc2.weight.trainable = False

    for outputs in (False, True):
        built, net = Built(None, then=freeze), pretrained()
        freeze(net)
        pair = built.rewrite(optimizer="sgd", lr=0.1, loss=built.loss, outputs=[built.loss] * outputs)
        main = start(pair, net, built.keys)
        assert_allclose([step(main) for _ in range(3)], trained(net), rtol=3e-3)
        assert_states(hpp.to_state_dict(main, built.keys), net, 3e-3)


def case_a_rate_that_only_python_knows_is_named():
    def slow_down(net):
        net.fc2 = nn.Linear(4, 4, paddle.ParamAttr(learning_rate=0.1))

    built = Built(None, then=slow_down)
    with warned(built.keys["fc2.weight"], "lr_scale"):
        built.rewrite(optimizer="sgd", loss=built.loss)


def case_an_added_loss_is_found():
    built, net, label = Built(None), pretrained(), np.ones((8, 4), "float32")
    expected = float(loss_of(net(paddle.to_tensor(BATCH["ids"])) - 1))
    pair = built.rewrite(outputs=built.output, add_loss="mse", optimizer="sgd")
    main, about = start(pair, net, built.keys), hpp.describe(pair[0])
    assert about.inputs == ["ids", "label"]
    assert_allclose(run(main, BATCH | {"label": label}, [about.loss])[0], expected, rtol=3e-3)


def case_an_inference_model_needs_no_startup():
    net = pretrained()
    net.eval()
    expected = net(paddle.to_tensor(BATCH["ids"])).numpy()
    program = export(net)
    keys = hpp.keys_of(net, program)
    with static_mode():
        loaded = static.load_inference_model("export", static.Executor(paddle.CPUPlace()))[0]
    assert_states(hpp.to_state_dict(loaded, keys), net)
    for dtype, tolerance in (("fp16", 5e-3), ("bf16", 4e-2)):
        with static.scope_guard(static.Scope()):
            main = start(hpp.rewrite(loaded, dtype=dtype, **ON_CPU), net, keys)
            assert_allclose(run(main, BATCH, hpp.describe(main).outputs)[0], expected, atol=tolerance)
            rounded = hpp.to_state_dict(main, keys)["embedding.weight"]
            assert (
                0
                < np.abs(rounded - net.embedding.weight.numpy()).max()
                <= 2 ** -(12 if dtype == "fp16" else 9)
            )


def case_weights_go_by_key_whatever_the_order():
    built = Built()
    program = built.load()
    for backwards, others in ((False, 0), (True, 0), (False, 1), (True, 3)):
        net = pretrained(backwards, others)
        paddle.save(net.state_dict(), "net.pdparams")
        states = [net, net.state_dict(), arrays(net), Path("net.pdparams"), paddle.load("net.pdparams")]
        every = [hpp.from_state_dict(program, state, built.keys) for state in states]
        expected = trained(net)
        for weights in every:
            session = hp.Session(program)
            assert session.load_weights(weights) == []
            assert_allclose([session.step(BATCH).loss for _ in range(3)], expected, rtol=1e-4)
        other = pretrained(not backwards)
        assert other.set_state_dict(hpp.to_state_dict(session, built.keys)) == ([], [])
        assert_states(arrays(other), net, 1e-5)

    # The generated names all fit, and give another model.
    session, net = hp.Session(program), pretrained()
    assert session.load_weights({it.name: it.numpy() for it in net.state_dict().values()}) == []
    assert abs(session.step(BATCH).loss / trained(net)[0] - 1) > 0.05


def case_half_weights_come_from_their_masters():
    built, net = Built(), pretrained()
    half = hp.rewrite(built.load(), dtype="bf16")
    weights = hpp.from_state_dict(half, net, built.keys)
    session = hp.Session(half)
    session.load_weights(weights)
    for source in (session, half.with_weights(weights)):
        assert_states(hpp.to_state_dict(source, built.keys), net)
    assert hp.audit(built.load(), [BATCH], weights=weights, dtype="fp16").passed

    # A clone has no report to name the masters.
    main, startup = built.rewrite()
    with static_mode():
        clone = main.clone()
    start((clone, startup), net, built.keys)
    assert_states(hpp.to_state_dict(clone, built.keys), net)
    assert_states(hpp.to_state_dict(main.state_dict("param"), built.keys), net)
    assert_allclose(step(main), trained(net)[0], rtol=3e-3)
    with refused("clone"):
        hpp.describe(clone)


def case_a_recurrent_layer_needs_no_flat_weight():
    main, startup, rows = static.Program(), static.Program(), np.ones((2, 3, 4), "float32")
    with static_mode(), static.program_guard(main, startup):
        layer = nn.LSTM(4, 4)
        output = layer(static.data("x", [2, 3, 4]))[0]
    keys, net = hpp.keys_of(layer), nn.LSTM(4, 4)
    expected = net(paddle.to_tensor(rows))[0].numpy()
    assert_allclose(run(start((main, startup), net, keys), {"x": rows}, [output])[0], expected, atol=1e-6)
    session = hp.Session(hpp.load(main, startup, outputs=[output]))
    session.load_weights(hpp.from_state_dict(main, net, keys))
    assert_allclose(*session.predict({"x": rows}).values(), expected, atol=1e-6)
    for source in (main, session):
        assert_states(hpp.to_state_dict(source, keys), net)


def case_a_half_state_dict_is_widened():
    built = Built()
    for dtype in ("float16", "bfloat16"):
        state = {key: it.astype(dtype) for key, it in pretrained().state_dict().items()}
        paddle.save(state, "half.pdparams")
        for source in (state, "half.pdparams"):
            weights = hpp.from_state_dict(built.main, source, built.keys)
            for key, tensor in state.items():
                assert_array_equal(weights[built.keys[key]], tensor.astype("float32").numpy())


def case_keys_that_do_not_fit_are_named():
    built, state = Built(), arrays(pretrained())
    take = functools.partial(hpp.from_state_dict, built.load(), keys=built.keys)

    def without(*keys):
        return {key: value for key, value in state.items() if key not in keys}

    assert take(without("fc1.weight")).keys() == take(state).keys()
    for key in ("fc2.bias", "norm._mean"):
        with refused(f"lacks `{key}`", "strict=False"):
            take(without(key))
    with refused("no place for `head.bias`"):
        take(state | {"head.bias": np.zeros(2)})
    with warned("`fc2.bias`", "`head.bias`"):
        assert len(take(without("fc2.bias") | {"head.bias": np.zeros(2)}, strict=False)) == 8
    with refused("nothing fits", "`net.embedding.weight`"):
        take({f"net.{key}": value for key, value in sorted(state.items())}, strict=False)
    with refused("`fc2.weight` is float32[4, 2]", "fp32[4, 4]"):
        take(state | {"fc2.weight": np.zeros((4, 2), "float32")}, strict=False)
    with refused("`fc2.bias` is int64"):
        take(state | {"fc2.bias": np.zeros(4, "int64")})
    with refused("`fc1.bias` and `tied.bias` differ"):
        take(state | {"tied.bias": state["tied.bias"] + 1})
    with refused("keys_of"):
        take(state, keys=None)
    with refused("keys_of"):
        take(state, keys=pretrained())
    with refused("holds no value"):
        take(built.net)
    with refused("nowhere.pdparams", "no such file"):
        take("nowhere.pdparams")
    Path("cut.pdparams").write_bytes(b"\x80\x04}")
    with refused("cut.pdparams", "paddle.save"):
        take("cut.pdparams")
    with refused("no value"):
        hpp.to_state_dict(built.load(), built.keys)
    with warned("`extra`", built.keys["fc2.bias"]):
        keys = {key: name for key, name in built.keys.items() if key != "fc2.bias"} | {"extra": "nowhere"}
        hpp.to_state_dict(take(state), keys)


def case_an_export_gets_keys_only_from_evidence():
    net = pretrained(backwards=False)
    net.eval()
    program, other = export(net), pretrained(backwards=True)
    paddle.save(other.state_dict(), "other.pdparams")
    truth = {key: it.name for key, it in net.state_dict().items()}
    for source in (net, other, "other.pdparams"):
        assert hpp.keys_of(source, program) == truth
    trained(other)
    other.eval()
    with refused("not the model that was exported", "`embedding_0.w_0`"):
        hpp.keys_of(other, program)
    with refused("order in which"):
        hpp.keys_of(net)
    if IS_PIR:
        with refused("export.pdiparams.info", "keys_of(layer, program)"):
            hpp.keys_of("export")
    else:
        assert hpp.keys_of("export") == hpp.keys_of("export.pdmodel")
    weights = hpp.from_state_dict(program, other, truth if IS_PIR else hpp.keys_of("export"))
    (output,) = hp.Session(program.with_weights(weights)).predict(BATCH).values()
    assert_allclose(output, other(paddle.to_tensor(BATCH["ids"])).numpy(), atol=1e-5)

    twins = pretrained(backwards=False), pretrained(backwards=True)
    for twin in twins:
        twin.fc2.bias.set_value(twin.fc1.bias.numpy())
    program = export(twins[0])
    assert hpp.keys_of(twins[0], program) == truth
    with refused("`fc2.bias`", "which is which"):
        hpp.keys_of(twins[1], program)


def case_a_static_state_dict_goes_by_the_names_of_variables():
    built, net = Built(), pretrained()
    start((built.main, built.startup), net, built.keys)
    with static_mode():
        static.save(built.main, "static")
    session = hp.Session(built.load())
    for state in (built.main.state_dict(), "static.pdparams", paddle.load("static.pdparams")):
        session.load_weights(hpp.from_state_dict(built.main, state))
        assert_states(hpp.to_state_dict(session, built.keys), net)
    other = Built(backwards=True)
    weights = hpp.from_state_dict(other.main, hpp.to_state_dict("static.pdparams", built.keys), other.keys)
    assert_array_equal(weights[other.keys["fc2.weight"]], net.fc2.weight.numpy())

    # Only ProgramDesc calls a statistic a parameter.
    del weights[other.keys["norm._mean"]]
    with (warned if IS_PIR else refused)(other.keys["norm._mean"]):
        hpp.from_state_dict(other.main, weights)
    with refused("dygraph numbers", "`keys`"):
        hpp.from_state_dict(built.main, {it.name: it for it in net.state_dict().values()})


def case_a_scope_is_set_whole_or_not_at_all():
    built, net, scope = Built(), pretrained(), static.Scope()
    main, startup = built.rewrite()
    weights = hpp.from_state_dict(main, net, built.keys)
    with refused("startup program"):
        hpp.set_weights(main, weights, scope=scope)
    with static.scope_guard(scope):
        run(startup)
    hpp.set_weights(main, weights, scope=scope, place=paddle.CPUPlace())
    with refused("`scope`"):
        hpp.to_state_dict(main, built.keys)
    with refused("`embedding.weight`", "from_state_dict"):
        hpp.set_weights(main, dict(sorted(arrays(net).items())), scope=scope)
    name = built.keys["embedding.weight"]
    with refused(f"`{name}`", "fp16 cannot hold", f"weight:{name}"):
        hpp.set_weights(main, {it: 1e6 * value for it, value in weights.items()}, scope=scope)
    assert_states(hpp.to_state_dict(main, built.keys, scope=scope), net)
    cured = hpp.rewrite(built.main, built.startup, keep_fp32=f"weight:{name}")[0]
    assert name not in dict(hpp.describe(cured).report.masters)


def case_faults_of_a_rewrite_name_no_file():
    built = Built()
    with refused("`main` is a str", "halfpass.load"):
        hpp.rewrite("main.pdmodel")
    with refused("startup"):
        hpp.rewrite(built.startup, built.main)
    with refused("`target`"):
        built.rewrite(target="onnx")
    with refused("dtype"):
        built.rewrite(dtype="fp12")
    with refused("`outputs[1]`"):
        built.rewrite(outputs=[built.output, Built().output if IS_PIR else "nowhere"])
    with refused("already"):
        hpp.rewrite(*built.rewrite())
    if IS_PIR:
        main, startup = static.Program(), static.Program()
        with static_mode(), static.program_guard(main, startup):
            y = nn.Linear(2, 2)(static.data("x", [1, 2])).mean()
            paddle.optimizer.SGD().minimize(static.nn.cond(y > 0, lambda: y * 2, lambda: y * 3))
        with refused("gradient of an `if`"):
            hpp.rewrite(main, startup)


def case_the_page_runs():
    page = {"__name__": "page"}
    # `jit.save` reads the source of the model.
    Path("page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)))
    on_cpu = functools.partial(hpp.rewrite, keep_fp32="*")
    with mock.patch.object(hpp, "rewrite", on_cpu), contextlib.redirect_stdout(None):
        exec(compile(Path("page.py").read_text(), os.path.abspath("page.py"), "exec"), page)
    page["model"].set_state_dict(paddle.load("model.pdparams"))
    expected = page["model"](paddle.to_tensor(page["batch"]["x"]))
    assert_allclose(page["predicted"], expected.numpy(), atol=1e-5)
    assert_allclose([page["first_loss"], page["result"].loss], float(loss_of(expected)), rtol=1e-2, atol=1e-4)
    assert hp.read_tensors("weights.safetensors").keys() == page["export"].params.keys()


def case_attention_with_paddles_own_gradients_is_fused():
    if not IS_PIR and not paddle.__version__.startswith("2."):
        return  # Paddle 3 cannot build this layer without PIR.

    def built(length):
        main, startup = static.Program(), static.Program()
        with static_mode(), static.program_guard(main, startup), unique_name.guard():
            layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, normalize_before=True)
            x, mask = static.data("x", [2, length, 16]), static.data("mask", [2, 1, 1, length])
            loss = loss_of(layer(x, mask))
            paddle.optimizer.SGD(0.5).minimize(loss)
        run(startup)
        program, keys = hpp.load(main, startup), hpp.keys_of(layer)
        session = hp.Session(program, device="cpu")
        session.load_weights(hpp.from_state_dict(program, hpp.to_state_dict(main, keys), keys))
        x = np.random.default_rng(0).standard_normal((2, length, 16), "float32")
        mask = np.where(np.arange(length) < np.reshape([length, 30], (2, 1, 1, 1)), 0, -1e4)
        return main, loss, session, {"x": x, "mask": mask.astype("float32")}

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    main, loss, session, batch = built(70)
    for _ in range(3):
        assert_allclose(session.step(batch).loss, run(main, batch, [loss])[0], rtol=1e-5)
    *_, session, batch = built(3000)
    before = resident_bytes()
    session.step(batch)
    assert resident_bytes() - before < 2 * 4 * 3000 * 3000


def failure_of(case, folder):
    folder.mkdir()
    os.chdir(folder)
    paddle.disable_static()
    paddle.seed(0)
    try:
        with static.scope_guard(static.Scope()), warnings.catch_warnings():
            warnings.simplefilter("error", hp.Warning)
            globals()[case]()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    top = Path(sys.argv[1]).resolve()
    failures = {case: failure_of(case, top / case) for case in sys.argv[2:]}
    (top / "failures.json").write_text(json.dumps(failures))
