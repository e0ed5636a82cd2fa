"""ESPnet's own training of a language model. It keeps the best epochs and the latest, and averages them."""

import torch
import typeguard
from espnet2.tasks.lm import LMTask
from espnet2.train.trainer import Trainer
from saves import Save, best_two, check_average, still_there, weights_of

WER = {1: 0.6104, 2: 0.2502, 3: 0.4403, 4: 0.2504, 5: 0.2501, 6: 0.5205}
OPTIONS = """
    --token_type word --token_list tokens.txt --lm_conf unit=6 --lm_conf nlayers=1
    --train_data_path_and_name_and_type text,text,text --train_shape_file shapes
    --valid_data_path_and_name_and_type text,text,text --valid_shape_file shapes
    --batch_type unsorted --batch_size 2 --num_workers 0 --optim adam --optim_conf lr=0.05
    --max_epoch 6 --best_model_criterion valid,wer,min --keep_nbest_models 3
    --use_tensorboard false --use_matplotlib false
"""


def write_corpus(folder):
    (folder / "tokens.txt").write_text("<blank>\n<unk>\nyes\nno\n<sos/eos>\n")
    (folder / "text").write_text("a yes no\nb no no\nc no yes\nd yes yes\n")
    (folder / "shapes").write_text("a 2\nb 2\nc 2\nd 2\n")


def write(run):
    saves = []
    folder = run / "exp" / "lm_train_rnn_word"

    class Recorder(Trainer):
        @classmethod
        def validate_one_epoch(cls, model, reporter, **_):
            epoch = reporter.get_epoch()
            reporter.register({"wer": torch.tensor(WER[epoch])})
            reporter.next()
            saves.append(Save(folder / f"{epoch}epoch.pth", weights_of(model), epoch=epoch, score=WER[epoch]))

    class Task(LMTask):
        trainer = Recorder

    write_corpus(run.parent)
    with typeguard.suppress_type_checks():  # ESPnet's annotations do not hold under a recent typeguard.
        Task.main(cmd=[*OPTIONS.split(), "--output_dir", str(folder)])
    saves[-1].twins.append(folder / "checkpoint.pth")
    return still_there(saves)


def load(path):
    model, _ = LMTask.build_model_from_file("run/exp/lm_train_rnn_word/config.yaml", path)
    return model.state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.pth", load, best_two(saves, "min"), best=2, metric="valid.wer")
