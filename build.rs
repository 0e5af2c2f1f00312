//! Compiles the protobuf schemas, with no need for `protoc`.

const SCHEMAS: [&str; 2] = ["paddle.proto", "paddle_extras.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(SCHEMAS, ["proto"])?;
    prost_build::Config::new().bytes(["."]).compile_fds(descriptors)?;
    Ok(())
}
