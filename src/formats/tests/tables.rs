use super::{Folder, assert_fails, tensors_of, utf16, with_inputs};
use crate::Result;
use crate::formats::{Data, Tensors, read_data};
use crate::ir::{DType, Program};

const CLEAN: &str = "a,b,kind\n1.5,-2,0\n0.25,1000,2\n";

fn classifier() -> Program {
    with_inputs(&[("x", DType::Fp16, &[-1, 2]), ("y", DType::Int64, &[-1, 1])])
}

fn open(program: &Program, contents: impl AsRef<[u8]>, label: Option<&str>) -> Result<Data> {
    read_data(&[Folder::new().write("my data.CSV", contents).display().to_string()], label, program, &[])
}

fn read_for(program: &Program, contents: impl AsRef<[u8]>, label: Option<&str>) -> Result<Tensors> {
    open(program, contents, label).map(tensors_of)
}

fn read(contents: impl AsRef<[u8]>, label: &str) -> Result<Tensors> {
    read_for(&classifier(), contents, Some(label))
}

/// Reads `contents` as the evaluation file of a run that trains on `training`.
fn read_like(training: &str, contents: &str, label: &str) -> Result<Tensors> {
    let like = open(&classifier(), training, Some(label)).unwrap().headers;
    let folder = Folder::new();
    let file = folder.write("eval.csv", contents).display().to_string();
    read_data(&[file], Some(label), &classifier(), &like).map(tensors_of)
}

#[test]
fn columns_are_shaped_for_the_program() {
    let tensors = read(CLEAN, "kind").unwrap();
    assert_eq!((tensors["x"].shape(), tensors["x"].to_f64()), (&[2, 2][..], vec![1.5, -2.0, 0.25, 1000.0]));
    assert_eq!((tensors["y"].shape(), tensors["y"].to_f64()), (&[2, 1][..], vec![0.0, 2.0]));

    let program = with_inputs(&[("ids", DType::Int64, &[-1, 1, -1]), ("weight", DType::Fp32, &[-1])]);
    let named = read_for(&program, "ids_0,Weight,ids_1\n9007199254740993,0.5,2\n", None).unwrap();
    assert_eq!((named["ids"].shape(), named["weight"].shape()), (&[1, 1, 2][..], &[1][..]));
    assert_eq!(named["ids"].bytes()[..8], 9_007_199_254_740_993i64.to_le_bytes());
    assert_fails(read_for(&program, CLEAN, None), &["`ids`, `weight`", "`label_column`"]);
}

#[test]
fn every_usual_form_gives_the_clean_result() {
    let clean = read(CLEAN, "kind").unwrap();
    let with_header = [
        "\u{FEFF}a,b,kind\r\n1.5,-2,0\r\n0.25,1000,2",
        "a,b,kind\r1.5,-2,0\r0.25,1000,2\r",
        "A;B;KIND\n1,5;-2;0\n0,25;1.000;2\n",
        "sep=;\na;b;kind\n1.5;-2;0\n0.25;1,000;2\n",
        "a\tb\tkind\n1,5\t\u{2212}2\t0\n0,25\t1\u{A0}000\t2\n",
        "a|b|kind\n1.5|-2|FALSE\n.25|1E+3|2.0\n",
        "Flowers, 2024\nexported by me,,\n\n,,\na, b, \" Kind \"\n1.5, -2, 0\n\n,,\n0.25, +1000, 2\n\n",
        "\"a\",\"b\",\"kind\"\n\"1,5\",\"-2\",\"0\"\n\"0,25\",\"1000\",\"2\"\n",
        ",a,b,kind\n0,1.5,-2,0\n1,0.25,1000,2\n",
        "0,1,kind\n1.5,-2,0\n0.25,1000,2\n",
        ",,kind,a,b,\n,,0,1.5,-2,\n,,2,0.25,1000,\n",
        "# a,b,kind\n1.5,-2,0\n# a note\n0.25,1000,2\n",
        "# a b kind\n1.5 -2 0\n0.25 1000 2\n",
        "#a,b,kind\r1.5,-2,0\r#####\r#0,0,\"1\r0.25,1000,2\r",
        "\"\",\"a\",\"b\",\"kind\"\n\"Mazda RX4\",1.5,-2,0\n\"Fiat 128\",0.25,1000,2\n",
        "a,\"b\n(mm)\",kind\n1.5,-2,0\n0.25,1000,2\n",
        "#TODO\na b kind\n1.5 -2 0\n## part 2\n0.25 1000 2\n",
        "Year,2024\n,a,b,kind\n2024-01-01,1.5,-2,0\n2024-01-02,0.25,1000,2\n",
        "  a     b kind\n1.5    -2    0\n0.25 1000    2\n",
    ];
    for text in with_header {
        assert_eq!(read(text, "kind").as_ref().map_err(ToString::to_string), Ok(&clean), "{text}");
    }
    assert_eq!(read(utf16(CLEAN), "kind").unwrap(), clean);
    assert_eq!(read(b"a;b;Gr\xF6\xDFe\n1,5;-2;0\n0,25;1\xA0000;2\n", "Größe").unwrap(), clean);
    for (text, label) in [("1.5,-2,0\n0.25,1000,2\n", "-1"), ("My title\n0;1,5;-2\n2;0,25;1000\n", "0")] {
        assert_eq!(read(text, label).unwrap(), clean, "{text}");
    }
}

#[test]
fn doubt_and_damage_are_named_and_never_guessed_at() {
    let cases: [(&str, &[&str]); 15] = [
        ("a;b;kind\n1,234;2;0\n", &["line 2, column 1", "`1,234` is ambiguous"]),
        ("a;b;kind\n1;2.500;0\n", &["line 2, column 2", "ambiguous"]),
        ("a;b;kind\n1,5;2;0\n2.5;2;0\n", &["line 3", "one decimal mark"]),
        ("a,b,kind\r\n1,2,0\r\n\r\n1,,0\r\n", &["line 4, column 2 (`b`)", "missing"]),
        ("a,b,kind\nNA,NA,0\n1,2,0\n", &["line 2", "missing value"]),
        ("a,b,kind\n5,7,cat\n6,8,dog\n", &["line 2, column 3", "`cat`", "number classes"]),
        ("5,7o,0\n6,8,1\n", &["line 1, column 2", "`7o`"]),
        ("a,b,kind\n1,2,0.5\n", &["0.5 is no integer", "`y`"]),
        ("a,b,kind\n1,2,0\n1,2,0,4\n", &["line 3 (`1,2,0,4`) has 4 values"]),
        ("a,b,c,kind\n1,2,3,0\n", &["takes 2 values a row", "has 3"]),
        ("a,b,kind\n1,O,O\n1,2,0\n", &["line 2, column 2", "`O`"]),
        ("1,2,0\n#NV,2,0\n", &["line 2, column 1", "`#NV` marks a missing value"]),
        ("1;2;0\n#ЗНАЧ!;#ЗНАЧ!;#ЗНАЧ!\n", &["line 2, column 1", "missing value"]),
        ("a,b,kind\n1,2,0\nTotal,2,0\n", &["line 3, column 1", "totals"]),
        ("a,b,kind\n", &["no rows of numbers"]),
    ];
    for (text, phrases) in cases {
        assert_fails(read(text, "-1"), &[phrases, &["my data.CSV"]].concat());
    }
    assert_fails(read(CLEAN, "knid"), &["did you mean `kind`?"]);
    assert_fails(read(CLEAN, "3"), &["no column 3"]);
    assert_fails(read("1,2,0\n", "kind"), &["no header"]);
}

#[test]
fn whatever_is_passed_over_or_assumed_gets_a_note() {
    let cases: [(&str, usize, &str); 9] = [
        ("\na,b,y\n\n1,2,0\n \n\u{1A}", 1, ""),
        ("# a b y\n1 2 0\n", 1, ""),
        ("Flowers\na,b,y\n1,2,0\n#3,4,1\n", 1, "not read as data: line 1 (`Flowers`), line 4 (`#3,4,1`)"),
        ("a,b,y\nmm,mm,class\n1,2,0\n", 1, "not read as data: line 1 (`a,b,y`)"),
        ("1,2,0\n,,\n,,\n,,\n,,\n3,4,1\n", 2, "line 4 (`,,`), and 1 more"),
        ("1,2,O\n3,4,1\n", 1, "line 1 (`1,2,O`) is read as the header"),
        ("0,1,2\n1.5,2.5,0\n", 1, "line 1 (`0,1,2`) is read as the header"),
        (",0,1,2\n0,5,6,1\n", 1, "line 1 (`,0,1,2`) is read as the header"),
        ("0,1,2\n5,6,1\n", 2, "line 1 (`0,1,2`) is read as data"),
    ];
    for (text, rows, phrase) in cases {
        let data = open(&classifier(), text, Some("-1")).unwrap();
        assert_eq!(data.arrays["x"].0.shape(), [rows, 2], "{text}");
        match &data.notes[..] {
            [] => assert_eq!(phrase, "", "{text}"),
            [note] => {
                assert!(!phrase.is_empty() && note.contains(phrase) && note.contains(".CSV: "), "{note}")
            }
            notes => panic!("{notes:?}"),
        }
    }
}

#[test]
fn a_second_file_is_matched_to_the_first_by_its_header() {
    let clean = read(CLEAN, "kind").unwrap();
    let same = [
        "Kind,b,A\n0,-2,1.5\n2,1000,0.25\n",
        ",b,kind,a\n0,-2,0,1.5\n1,1000,2,0.25\n",
        "1.5,-2,0\n0.25,1000,2\n",
    ];
    for text in same {
        for label in ["2", "-1"] {
            assert_eq!(read_like(CLEAN, text, label).unwrap(), clean, "{text}");
        }
    }
    assert_eq!(read_like(CLEAN, same[0], "kind").unwrap(), clean);
    assert_eq!(read_like("a+,a-,y\n1,2,0\n", "a-,a+,y\n-2,1.5,0\n1000,0.25,2\n", "y").unwrap(), clean);
    let different = [
        ("a,c,kind\n1,2,0\n", "lacks `b` and adds `c`"),
        ("a,b,id,kind\n1,2,3,0\n", "it adds `id`"),
        ("a,b,class\n1,2,0\n", "no column `kind`"),
    ];
    for (text, phrase) in different {
        assert_fails(read_like(CLEAN, text, "-1"), &[phrase, "eval.csv", "my data.CSV"]);
    }
}

#[test]
fn numbered_columns_are_taken_in_the_files_order() {
    let data = open(&classifier(), "x10,y,x2\n1.5,0,-2\n0.25,2,1000\n", Some("y")).unwrap();
    assert_eq!(tensors_of(data), read(CLEAN, "kind").unwrap());
}
