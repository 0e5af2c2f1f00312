//! Compiles the protobuf schemas, with no need for `protoc`.

const SCHEMAS: [&str; 4] = ["onnx.proto", "paddle.proto", "paddle_extras.proto", "tensorboard.proto"];
/// Large and rarely set, in a message that a model has many of.
const BOXED: [&str; 4] = ["t", "g", "tp", "sparse_tensor"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(SCHEMAS, ["proto"])?;
    let mut config = prost_build::Config::new();
    for field in BOXED {
        config.boxed(format!(".onnx.AttributeProto.{field}"));
    }
    config.bytes(["."]).compile_fds(descriptors)?;
    Ok(())
}
