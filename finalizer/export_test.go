package finalizer

// Order returns the stages' names in the order in which they run.
func (p *Plan) Order() (names []string) {
	for _, stage := range p.stages {
		names = append(names, stage.Name)
	}
	return names
}
