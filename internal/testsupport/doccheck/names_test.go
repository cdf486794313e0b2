package doccheck

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// library parses the files of the root module, but for tests and their support.
func library(t *testing.T) map[string]*ast.File {
	parsed := map[string]*ast.File{}
	for _, name := range files(t, ".go") {
		if strings.HasSuffix(name, "_test.go") || under(name, "examples", "internal/testbed", "internal/testsupport", "internal/apicheck") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, read(t, name), parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		parsed[name] = file
	}
	return parsed
}

func under(name string, folders ...string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(name+"/", folder+"/") })
}

// members returns the names of a type's fields or an interface's methods.
func members(spec *ast.TypeSpec) (names []*ast.Ident) {
	ast.Inspect(spec.Type, func(node ast.Node) bool {
		field, ok := node.(*ast.Field)
		if ok {
			names = append(names, field.Names...)
		}
		return !ok
	})
	return names
}

// declared returns what the public packages declare, as "package.Name" and "Type.Member".
func declared(t *testing.T) map[string][]string {
	names := map[string][]string{}
	add := func(owner string, idents ...*ast.Ident) {
		for _, ident := range idents {
			names[owner] = append(names[owner], ident.Name)
		}
	}
	for name, file := range library(t) {
		if strings.Contains(name, "internal/") {
			continue
		}
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.ValueSpec:
				add(file.Name.Name, node.Names...)
			case *ast.TypeSpec:
				add(file.Name.Name, node.Name)
				add(node.Name.Name, members(node)...)
			case *ast.FuncDecl:
				owner := file.Name.Name
				if node.Recv != nil {
					receiver := node.Recv.List[0].Type
					if pointer, ok := receiver.(*ast.StarExpr); ok {
						receiver = pointer.X
					}
					if ident, ok := receiver.(*ast.Ident); ok {
						owner = ident.Name
					}
				}
				add(owner, node.Name)
				return false
			}
			return true
		})
	}
	return names
}

func TestGoNamesInSentencesExist(t *testing.T) {
	names, checked := declared(t), 0
	// There, belay is the name under which Harvester imports the example.
	text := strings.Replace(manual(t), read(t, "docs/harvester.md"), "", 1)
	for _, span := range matches("`(\\w+(?:\\.[A-Z]\\w*)+)(?:\\(\\))?`", fenced.ReplaceAllString(text, "")) {
		parts := strings.Split(span, ".")
		if _, ours := names[parts[0]]; !ours && !token.IsExported(parts[0]) {
			continue
		}
		checked++
		for i := range parts[1:] {
			if !slices.Contains(names[parts[i]], parts[i+1]) {
				t.Errorf("the manual names %s, which no public package declares", span)
			}
		}
	}
	if checked == 0 {
		t.Error("found no Go name")
	}
}

func TestImportsFollowTheArchitecturePage(t *testing.T) {
	var rows []string
	for _, line := range strings.Split(read(t, "docs/architecture.md"), "\n") {
		rows = append(rows, matches("^\\| `([a-z/]+)` \\|", line)...)
	}
	row := func(folder string) int {
		return slices.IndexFunc(rows, func(r string) bool { return folder == r || (under(r, "internal") && under(folder, r)) })
	}
	seen := map[int]bool{}
	for name, file := range library(t) {
		from := row(path.Dir(name))
		seen[from] = true
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			folder, ours := strings.CutPrefix(imported, "github.com/belay-k8s/belay/")
			if !ours || from < 0 {
				continue
			}
			to := row(folder)
			workflow := to < 0 && !strings.Contains(folder, "internal/")
			upstream := under(folder, "internal/upstream", "internal/guest") && slices.Contains([]string{"finalizer", "fencing", "cancellation", "lease"}, rows[from])
			if workflow || upstream || (to >= 0 && to < from) {
				t.Errorf("%s may not import %s", name, folder)
			}
		}
	}
	for i, folder := range rows {
		if !seen[i] {
			t.Errorf("there is no code in %s", folder)
		}
	}
	if len(rows) == 0 {
		t.Error("found no table of folders")
	}
}
