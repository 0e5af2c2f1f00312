//! What users may rely on in the library's types. `scripts/check-api` holds their signatures.

#[test]
fn programs_and_errors_cross_threads() {
    fn is_shared<T: Send + Sync + 'static>(value: T) -> T {
        std::thread::spawn(|| value).join().unwrap()
    }
    let error = is_shared(halfpass::Program::from_json("[]")).unwrap_err();
    assert_eq!(error.kind(), halfpass::ErrorKind::File);
}
