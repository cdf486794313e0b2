package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/exp/apidiff"
)

// A package's file is named after its path within the module, with dots for slashes.
const (
	rootName  = "root"
	extension = ".txt"
)

func writeBaseline(dir string, api *apidiff.Module) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	stale, _ := filepath.Glob(filepath.Join(dir, "*"+extension))
	for _, file := range stale {
		if err := os.Remove(file); err != nil {
			return err
		}
	}
	for _, pkg := range api.Packages {
		text, err := stub(pkg)
		if err != nil {
			return fmt.Errorf("%s: %w", pkg.Path(), err)
		}
		name := rootName
		if within, ok := strings.CutPrefix(pkg.Path(), api.Path+"/"); ok {
			name = strings.ReplaceAll(within, "/", ".")
		}
		if err := os.WriteFile(filepath.Join(dir, name+extension), text, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// baseline type-checks the stubs. They import each other, and today's dependencies.
type baseline struct {
	files   map[string]string
	checked map[string]*types.Package
	others  types.Importer
}

func readBaseline(dir string, current compiled) (*apidiff.Module, error) {
	files, _ := filepath.Glob(filepath.Join(dir, "*"+extension))
	if len(files) == 0 {
		return nil, fmt.Errorf("there is no baseline in %s", dir)
	}
	b := baseline{files: map[string]string{}, checked: map[string]*types.Package{}, others: current.importer}
	for _, file := range files {
		path := current.api.Path
		if name := strings.TrimSuffix(filepath.Base(file), extension); name != rootName {
			path += "/" + strings.ReplaceAll(name, ".", "/")
		}
		b.files[path] = file
	}
	old := &apidiff.Module{Path: current.api.Path}
	for path := range b.files {
		pkg, err := b.Import(path)
		if err != nil {
			return nil, err
		}
		old.Packages = append(old.Packages, pkg)
	}
	return old, nil
}

// Import implements types.Importer.
func (b baseline) Import(path string) (*types.Package, error) {
	if b.files[path] == "" {
		return b.others.Import(path)
	}
	if pkg := b.checked[path]; pkg != nil {
		return pkg, nil
	}
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, b.files[path], nil, 0)
	if err != nil {
		return nil, err
	}
	config := types.Config{Importer: b, IgnoreFuncBodies: true}
	b.checked[path], err = config.Check(path, positions, []*ast.File{file}, nil)
	return b.checked[path], err
}
