"""SAC, with three optimizers and negative rewards. Each callback has a folder of its own."""

import gymnasium
from saves import Save, best_two, check_average, weights_of
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor


def pendulum():
    return Monitor(gymnasium.make("Pendulum-v1", max_episode_steps=10))


def weights_of_agent(agent):
    return weights_of(agent.policy) | {"log_ent_coef": agent.log_ent_coef.detach().clone()}


def write(run):
    saves = []
    checkpoints = CheckpointCallback(30, run / "checkpoints", "sac_pendulum_v1", save_replay_buffer=True)
    evaluation = EvalCallback(
        pendulum(), n_eval_episodes=2, eval_freq=30, log_path=run / "eval", best_model_save_path=run / "best"
    )

    class Recorder(BaseCallback):
        def _on_step(self):
            step = self.num_timesteps
            if step % 30 == 0:
                path = run / "checkpoints" / f"sac_pendulum_v1_{step}_steps.zip"
                saves.append(Save(path, weights_of_agent(agent), step, score=evaluation.last_mean_reward))
            return True

    agent = SAC(
        "MlpPolicy",
        pendulum(),
        learning_rate=0.01,
        learning_starts=10,
        buffer_size=200,
        batch_size=8,
        policy_kwargs={"net_arch": [8]},
        device="cpu",
        seed=0,
    )
    evaluation.eval_env.seed(0)
    agent.learn(150, callback=[checkpoints, evaluation, Recorder()])
    max(saves, key=lambda save: save.score).twins.append(run / "best" / "best_model.zip")
    return saves


def load(path):
    return weights_of_agent(SAC.load(path, device="cpu"))


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.zip", load, saves[-2:], last=2)


def test_the_best_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out.zip", load, best_two(saves, "max"), best=2, metric="eval/mean_reward")
