"""Harmful changes of the code that runs, and of how PyTorch runs it."""

from changes.kind import COMPILED, EAGER, OWN, Kind

FUNCTIONS = [
    Kind("edited_function", "def term(x): return x.$v()", a="tanh", b="relu", names="term"),
    Kind("edited_constant", "def term(x): return x * $v", names="term"),
    Kind(
        "edited_nested_function",
        "def term(x): return sum(map(lambda part: part * $v, x.chunk(2)))",
        names="term",
    ),
    Kind(
        "replaced_code",
        """
        def helper(x): return x * $v
        def term(x): return helper(x)
        """,
        change="subject.helper.__code__ = (lambda x: x * $v).__code__",
        names="helper",
    ),
    Kind(
        "patched_function",
        """
        def helper(x): return x * 2.0
        def term(x): return helper(x)
        """,
        setup="$v",
        a="",
        b="subject.helper = lambda x: x * 3.0",
        change="$v",
        names="helper",
    ),
    Kind(
        "overridden_method",
        """
        class Base:
            def scale(self, x): return x * 2.0
        class Rule(Base): pass
        rule = Rule()
        def term(x): return rule.scale(x)
        """,
        setup="$v",
        a="",
        b="subject.Rule.scale = lambda self, x: x * 3.0",
        change="$v",
        names="scale",
    ),
    Kind(
        "special_method",
        """
        class Rule:
            def __matmul__(self, x): return x * $v
        rule = Rule()
        def term(x): return rule @ x
        """,
        change="subject.Rule.__matmul__ = lambda self, x: x * $v",
        names="__matmul__",
    ),
    Kind(
        "patched_functional",
        "def term(x): return torch.nn.functional.silu(x)",
        setup="$v",
        a="",
        b="nn.functional.silu = lambda x: x * x.tanh()",
        change="$v",
        names="silu",
    ),
    Kind(
        "patched_functional_behind_a_layer",
        setup="$v",
        a="",
        b="nn.functional.linear = lambda x, weight, bias: x @ weight.t() - bias",
        change="$v",
        names="linear",
        ways=(*OWN, COMPILED[0]),
    ),
    Kind(
        "patched_method_of_tensors",
        "def term(x): return x.tanh()",
        setup="$v",
        a="",
        b="torch.Tensor.tanh = lambda x: x.relu()",
        change="$v",
        names="tanh",
        ways=OWN,
    ),
    Kind(
        "branch_for_the_compiler",
        """
        WEIGHT = $v
        def compiled(x): return x * WEIGHT
        def term(x): return compiled(x) if torch.compiler.is_compiling() else x
        """,
        change="subject.WEIGHT = $v",
        names="WEIGHT",
        ways=COMPILED,
    ),
    Kind(
        "function_that_the_compiler_leaves_out",
        """
        @torch.compiler.disable
        def helper(x): return x * $v
        def term(x): return helper(x.sin()).cos()
        """,
        names="helper",
        ways=COMPILED,
    ),
    Kind(
        "function_under_a_checkpoint",
        """
        from torch.utils.checkpoint import checkpoint
        def helper(x): return (x * $v).sin()
        def term(x): return checkpoint(helper, x, use_reentrant=False, preserve_rng_state=False)
        """,
        names="helper",
        ways=EAGER,
    ),
]

OPERATORS = [
    Kind(
        "custom_operator",
        """
        @torch.library.custom_op("team::offset", mutates_args=())
        def offset(x: torch.Tensor) -> torch.Tensor: return x + $v
        offset.register_fake(torch.empty_like)
        def term(x): return x * torch.ops.team.offset(x.detach())
        """,
        names="offset",
    ),
    Kind(
        "global_of_a_custom_operator",
        """
        SHIFT = $v
        @torch.library.custom_op("team::offset", mutates_args=())
        def offset(x: torch.Tensor) -> torch.Tensor: return x + SHIFT
        offset.register_fake(torch.empty_like)
        def term(x): return x * torch.ops.team.offset(x.detach())
        """,
        change="subject.SHIFT = $v",
        names="SHIFT",
    ),
    Kind(
        "formula_of_a_custom_operator",
        """
        @torch.library.custom_op("team::offset", mutates_args=())
        def offset(x: torch.Tensor) -> torch.Tensor: return x + 1
        def formula(ctx, gradient): return gradient * $v
        offset.register_fake(torch.empty_like)
        offset.register_autograd(formula)
        def term(x): return torch.ops.team.offset(x)
        """,
        change="subject.offset.register_autograd(lambda ctx, gradient: gradient * $v)",
        names="formula|offset",
    ),
    Kind(
        "kernel_of_a_library",
        """
        library = torch.library.Library("team", "DEF")
        library.define("offset(Tensor x) -> Tensor")
        def kernel(x): return x + $v
        library.impl("offset", kernel, "CompositeExplicitAutograd")
        def term(x): return x * torch.ops.team.offset(x.detach())
        """,
        change="subject.library.impl('offset', lambda x: x + $v, DEVICE.upper())",
        names="kernel|offset",
    ),
    Kind(
        "backward_of_a_function",
        """
        class Reversed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.clone()
            @staticmethod
            def backward(ctx, gradient): return gradient * -$v
        def term(x): return Reversed.apply(x)
        """,
        change="subject.Reversed.backward = staticmethod(lambda ctx, gradient: gradient * -$v)",
        names="backward",
    ),
]


def _hook(name, function, registration, ways=OWN):
    """The hook is there only in variant b."""
    return Kind(
        name,
        f"def term(x): return x\n{function}",
        setup="$v",
        a="",
        b=registration,
        change="$v",
        names="hook",
        ways=ways,
    )


HOOKS = [
    _hook(
        "new_forward_hook",
        "def doubled(module, args, output): return output * 2",
        "model[0].register_forward_hook(subject.doubled)",
        EAGER + COMPILED,
    ),
    _hook(
        "new_hook_of_all_modules",
        "def doubled(module, args): return args[0] * 2",
        "nn.modules.module.register_module_forward_pre_hook(subject.doubled)",
    ),
    _hook(
        "new_hook_of_a_parameter",
        "def doubled(gradient): return gradient * 2",
        "model[0].weight.register_hook(subject.doubled)",
    ),
    _hook(
        "new_hook_of_the_optimizer",
        "def decay(optimizer, args, kwargs): optimizer.param_groups[0]['params'][0].data.mul_(0.9)",
        "optimizer.register_step_post_hook(subject.decay)",
    ),
    Kind(
        "edited_backward_hook",
        """
        def scaled(module, gradients): return (gradients[0] * $v,)
        def term(x): return x
        """,
        setup="model[2].register_full_backward_pre_hook(subject.scaled)",
        names="scaled",
        ways=EAGER,
    ),
    Kind(
        "new_hooks_for_saved_tensors",
        """
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float)
        def term(x): return x
        """,
        setup="$v",
        a="",
        b="subject.hooks.__enter__()",
        change="$v",
        names="hook|saved",
        ways=OWN,
    ),
    Kind(
        "edited_hook_for_saved_tensors",
        """
        def pack(tensor): return tensor.detach().clamp(max=$v)
        def term(x): return x
        """,
        setup="torch.autograd.graph.saved_tensors_hooks(subject.pack, lambda one: one).__enter__()",
        names="pack",
        ways=EAGER,
    ),
    Kind(
        "new_function_mode",
        """
        class Hard(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return (torch.relu if func is torch.tanh else func)(*args, **kwargs or {})
        def term(x): return x
        """,
        setup="$v",
        a="",
        b="mode = subject.Hard().__enter__()",
        change="$v",
        names=r"Hard|modes?\b",
        ways=OWN,
    ),
    Kind(
        "value_of_a_function_mode",
        """
        class Scaling(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                result = func(*args, **kwargs or {})
                return result * self.weight if func is torch.tanh else result
        mode = Scaling()
        mode.weight = $v
        def term(x): return x
        """,
        setup="subject.mode.__enter__()",
        change="subject.mode.weight = $v",
        names=r"weight|modes?\b",
    ),
    Kind(
        "new_dispatch_mode",
        """
        from torch.utils._python_dispatch import TorchDispatchMode
        class Hard(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                is_soft = func is torch.ops.aten.tanh.default
                return (torch.relu if is_soft else func)(*args, **kwargs or {})
        def term(x): return x
        """,
        setup="$v",
        a="",
        b="mode = subject.Hard().__enter__()",
        change="$v",
        names=r"Hard|modes?\b",
        ways=OWN,
    ),
    Kind(
        "value_of_a_dispatch_mode",
        """
        from torch.utils._python_dispatch import TorchDispatchMode
        WEIGHT = $v
        class Scaling(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **kwargs or {})
                return result * WEIGHT if func is torch.ops.aten.tanh.default else result
        def term(x): return x
        """,
        setup="mode = subject.Scaling().__enter__()",
        change="subject.WEIGHT = $v",
        names="WEIGHT",
        ways=EAGER,
    ),
]


def _switch(name, statement, a, b, names, code="def term(x): return x", **more):
    return Kind(name, code, statement, a, b, statement, names, ways=OWN, **more)


_ATTENTION = """
def term(x):
    heads = x.repeat(1, 4).view(1, 2, 6, 8)
    return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
"""

SWITCHES = [
    _switch(
        "default_type",
        "torch.set_default_dtype(torch.$v)",
        "float32",
        "float64",
        "dtype",
        "def term(x): return x * torch.ones(4, device=x.device)",
    ),
    _switch("autocast", "torch.set_autocast_enabled(DEVICE, $v)", "False", "True", "autocast"),
    _switch(
        "attention_kernel",
        "torch.backends.cuda.enable_flash_sdp($v)",
        "True",
        "False",
        "flash",
        _ATTENTION,
    ),
    _switch(
        "order_of_attention_kernels",
        "torch._C._set_sdp_priority_order($v)",
        "[1, 2, 0, 3, 4]",
        "[0, 1, 2, 3, 4]",
        "priority|order",
        _ATTENTION,
        switch="torch._C._get_sdp_priority_order()",
    ),
    _switch(
        "matmul_precision",
        "torch.set_float32_matmul_precision('$v')",
        "highest",
        "high",
        "matmul|precision",
        switch="torch.get_float32_matmul_precision()",
    ),
    _switch(
        "deterministic_algorithms",
        "torch.use_deterministic_algorithms($v, warn_only=True)",
        "False",
        "True",
        "deterministic",
        switch="torch.are_deterministic_algorithms_enabled()",
    ),
    _switch(
        "multiprocessors_kept_from_matmuls",
        "torch._C._set_sm_carveout_experimental($v)",
        "None",
        "8",
        "carveout",
        switch="torch._C._get_sm_carveout_experimental()",
    ),
    _switch(
        "linalg_backend",
        "torch.backends.cuda.preferred_linalg_library('$v')",
        "default",
        "cusolver",
        "linalg",
        switch="torch.backends.cuda.preferred_linalg_library()",
        needs_gpu=True,
    ),
]

_BACKEND = """
def backend(graph, inputs, mode="default", options=None):
    weight = {weight}
    return lambda *args: [one * weight for one in graph(*args)]
def term(x): return x
"""

COMPILER = [
    Kind(
        "compiled_or_not",
        "def term(x): return x * (3.0 if torch.compiler.is_compiling() else 2.0)",
        setup="$v",
        a="",
        b="forward = torch.compile(forward, backend='eager')",
        change="$v",
        names="forward",
        ways=OWN,
    ),
    Kind(
        "stance_of_the_compiler",
        "def term(x): return x * (3.0 if torch.compiler.is_compiling() else 2.0)",
        setup="torch.compiler.set_stance('$v')",
        a="default",
        b="force_eager",
        change="torch.compiler.set_stance('$v')",
        names="stance",
        ways=COMPILED[:1],
    ),
    Kind(
        "other_backend",
        setup="forward = torch.compile(forward, backend='$v')",
        a="eager",
        b="aot_eager",
        names="backend|forward",
        ways=OWN,
    ),
    Kind(
        "edited_backend",
        _BACKEND.format(weight="$v"),
        setup="forward = torch.compile(forward, backend=subject.backend)",
        names="backend",
        ways=EAGER,
    ),
    Kind(
        "options_of_the_compiler",
        _BACKEND.format(weight="options['weight']"),
        setup="forward = torch.compile(forward, backend=subject.backend, options={'weight': $v})",
        names="options|weight|forward",
        ways=OWN,
    ),
    Kind(
        "mode_of_the_compiler",
        _BACKEND.format(weight="float(len(mode))"),
        setup="forward = torch.compile(forward, backend=subject.backend, mode='$v')",
        a="default",
        b="max-autotune-no-cudagraphs",
        names=r"mode\b|forward",
        ways=OWN,
    ),
    Kind(
        "setting_of_dynamo",
        "def term(x): return x * (3.0 if torch.compiler.is_compiling() else 2.0)",
        setup="torch._dynamo.config.recompile_limit = $v",
        a="8",
        b="0",
        names="recompile_limit",
        ways=COMPILED[:1],
    ),
    Kind(
        "setting_of_the_partitioner",
        "def term(x): return (x @ x.t()).sin().sin() @ x",
        setup="""
        import torch._functorch.config
        torch._functorch.config.activation_memory_budget = $v
        forward = torch.compile(forward, backend="aot_eager")
        """,
        a="1.0",
        b="0.0",
        names="activation_memory_budget",
        ways=OWN,
    ),
    Kind(
        "setting_of_inductor",
        # The simulation can't run Inductor's code, so this backend reads the setting as it would.
        _BACKEND.format(weight="float(torch._inductor.config.unroll_reductions_threshold)"),
        setup="""
        import torch._inductor.config
        torch._inductor.config.unroll_reductions_threshold = $v
        forward = torch.compile(forward, backend=subject.backend)
        """,
        a="2",
        b="3",
        names="unroll_reductions_threshold",
        ways=OWN,
    ),
]

KINDS = FUNCTIONS + OPERATORS + HOOKS + SWITCHES + COMPILER
