//! Snapshots the library's public API, which may only grow: a line that changes or goes is a break.

use std::collections::{BTreeMap, BTreeSet};

use syn::{Attribute, Fields, ImplItem, Item, TraitItem, Type, UseTree, Visibility, parse_quote};

use crate::support::{root, source_files};

/// Attributes that a user's code can depend on.
fn keep_binding(attributes: &mut Vec<Attribute>) {
    attributes
        .retain(|it| ["derive", "non_exhaustive", "default"].iter().any(|name| it.path().is_ident(name)));
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn exported_names(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => exported_names(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(exported_names).collect(),
        UseTree::Name(name) => vec![name.ident.to_string()],
        UseTree::Rename(_) | UseTree::Glob(_) => panic!("export items one by one, under their own names"),
    }
}

fn declared(item: &Item) -> Option<(String, &Visibility)> {
    let (name, visibility) = match item {
        Item::Struct(it) => (&it.ident, &it.vis),
        Item::Enum(it) => (&it.ident, &it.vis),
        Item::Trait(it) => (&it.ident, &it.vis),
        Item::Type(it) => (&it.ident, &it.vis),
        Item::Fn(it) => (&it.sig.ident, &it.vis),
        _ => return None,
    };
    Some((name.to_string(), visibility))
}

fn name_of(ty: &Type) -> Option<String> {
    match ty {
        Type::Reference(reference) => name_of(&reference.elem),
        Type::Path(path) => Some(path.path.segments.last()?.ident.to_string()),
        _ => None,
    }
}

fn hide_private(fields: &mut Fields) {
    fields.iter_mut().for_each(|field| field.attrs.clear());
    match fields {
        Fields::Named(it) => it.named = it.named.iter().filter(|it| is_public(&it.vis)).cloned().collect(),
        _ => fields.iter_mut().filter(|it| !is_public(&it.vis)).for_each(|it| it.ty = parse_quote!(_)),
    }
}

/// What a user sees of an item. Each public method gets a piece of its own, so that moving it changes nothing.
fn outline(mut item: Item) -> Vec<Item> {
    match &mut item {
        Item::Struct(it) => {
            keep_binding(&mut it.attrs);
            hide_private(&mut it.fields);
        }
        Item::Enum(it) => {
            keep_binding(&mut it.attrs);
            for variant in &mut it.variants {
                keep_binding(&mut variant.attrs);
                variant.fields.iter_mut().for_each(|field| field.attrs.clear());
            }
        }
        Item::Trait(it) => {
            it.attrs.clear();
            for member in &mut it.items {
                if let TraitItem::Fn(method) = member {
                    method.attrs.clear();
                    method.default.iter_mut().for_each(|body| body.stmts.clear());
                }
            }
        }
        Item::Type(it) => it.attrs.clear(),
        Item::Fn(it) => (it.attrs, it.block.stmts) = Default::default(),
        Item::Impl(it) => {
            it.attrs.clear();
            let members = std::mem::take(&mut it.items);
            if it.trait_.is_none() {
                let alone = |member| Item::Impl(syn::ItemImpl { items: vec![member], ..it.clone() });
                return members.into_iter().filter_map(public_member).map(alone).collect();
            }
        }
        _ => {}
    }
    vec![item]
}

fn public_member(mut member: ImplItem) -> Option<ImplItem> {
    match &mut member {
        ImplItem::Fn(it) if is_public(&it.vis) => (it.attrs, it.block.stmts) = Default::default(),
        ImplItem::Const(it) if is_public(&it.vis) => (it.attrs, it.expr) = (Vec::new(), parse_quote!(_)),
        _ => return None,
    }
    Some(member)
}

fn text(item: Item) -> String {
    let is_impl = matches!(item, Item::Impl(_));
    let text = prettyplease::unparse(&syn::File { shebang: None, attrs: Vec::new(), items: vec![item] });
    let text = text.replace(" {}", "").replace("(mut self", "(self").replace(" mut self,", " self,");
    if !is_impl {
        return text;
    }
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace("( ", "(").replace(", )", ")") + "\n"
}

#[test]
fn programs_and_errors_cross_threads() {
    fn is_shared<T: Send + Sync + 'static>(value: T) -> T {
        std::thread::spawn(|| value).join().unwrap()
    }
    let error = is_shared(halfpass::Program::from_json("[]")).unwrap_err();
    assert_eq!(error.kind(), halfpass::ErrorKind::File);
}

#[test]
fn the_public_api_is_as_released() {
    let mut items = Vec::new();
    for file in source_files(root().join("src")) {
        let module = file.strip_prefix(root().join("src")).unwrap().iter().next().unwrap().to_owned();
        let parsed = syn::parse_file(&std::fs::read_to_string(&file).unwrap()).unwrap();
        items.extend(parsed.items.into_iter().map(|item| (module.clone(), item)));
    }
    let exports = items.iter().flat_map(|(module, item)| match item {
        Item::Use(it) if module == "lib.rs" && is_public(&it.vis) => exported_names(&it.tree),
        _ => Vec::new(),
    });
    let mut api = BTreeMap::new();
    for name in exports {
        let namesakes = items.iter().filter_map(|(module, item)| Some((module, item, declared(item)?)));
        let (public, private): (Vec<_>, Vec<_>) =
            namesakes.filter(|(.., it)| it.0 == name).partition(|(.., it)| is_public(it.1));
        let [(_, definition, _)] = public[..] else { panic!("`{name}` needs one `pub` definition") };
        // A module with a private type of the same name implements that one.
        let visible = items.iter().filter(|(module, _)| private.iter().all(|it| it.0 != module));
        let impls = visible.filter(
            |(_, item)| matches!(item, Item::Impl(it) if name_of(&it.self_ty).is_some_and(|ty| ty == name)),
        );
        let members: BTreeSet<_> = impls.flat_map(|(_, item)| outline(item.clone())).map(text).collect();
        let lines = outline(definition.clone()).into_iter().map(text).chain(members);
        api.insert(name, lines.collect::<String>());
    }
    insta::with_settings!({ snapshot_path => "../../snapshots", prepend_module_to_snapshot => false }, {
        insta::assert_snapshot!("public_api", Vec::from_iter(api.into_values()).join("\n"));
    });
}
