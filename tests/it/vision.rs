//! Segmentation models against Paddle. `tests/paddle/unet.py` makes them.

use crate::cli::ordinary_programs::paddle_trains_rewrites_of;
use crate::cli::paddle_cases::trains_like_paddle;

const UNET: &str = "vision/unet";
const WARPER: &str = "vision/warper";

#[test]
fn a_unet_trains_like_paddle() {
    trains_like_paddle(UNET, "cpu");
}

#[test]
fn samplers_volumes_and_scales_from_variables_train_like_paddle() {
    trains_like_paddle(WARPER, "cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn both_train_like_paddle_on_cuda() {
    for case in [UNET, WARPER] {
        trains_like_paddle(case, "cuda");
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_trains_the_rewritten_unet() {
    paddle_trains_rewrites_of(&[UNET]);
}
