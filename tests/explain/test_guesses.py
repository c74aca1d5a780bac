from tilepipe.cli.main import main

ROWS = """
import tilepipe as tp

@tp.kernel
def lengths(starts, out):
    for i in tp.grid(out.shape[0]):
        out[i] = starts[i + 1] - starts[i]
"""


def test_a_simulation_that_fails_on_guessed_shapes_says_so(tmp_path, capsys):
    (path := tmp_path / "rows.py").write_text(ROWS)
    command = ["explain", str(path), "--simulate", "--target", "llvm", "--arg", "out=float16[256]"]
    assert main(command) == 1
    assert "guessed: starts=float16[256]. " in capsys.readouterr().err
    assert main([*command, "--arg", "starts=float16[257]"]) == 0
