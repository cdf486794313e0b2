package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

// compiled is a module as the compiler sees it.
type compiled struct {
	api *apidiff.Module
	// importer serves its packages and all that they import.
	importer types.Importer
}

func load(dir string) (compiled, error) {
	command := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}}\t{{.Export}}\t{{if and (not .DepOnly) .GoFiles (ne .Name \"main\")}}{{.Module.Path}}{{end}}", "./...")
	command.Dir, command.Stderr = dir, os.Stderr
	listing, err := command.Output()
	if err != nil {
		return compiled{}, fmt.Errorf("compile %s: %w", dir, err)
	}
	exports := map[string]string{}
	c := compiled{api: &apidiff.Module{}}
	c.importer = importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for line := range strings.Lines(string(listing)) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		path, module := fields[0], fields[2]
		exports[path] = fields[1]
		if module == "" || slices.Contains(strings.Split(strings.TrimPrefix(path, module), "/"), "internal") {
			continue
		}
		pkg, err := c.importer.Import(path)
		if err != nil {
			return c, err
		}
		c.api.Path, c.api.Packages = module, append(c.api.Packages, pkg)
	}
	return c, nil
}
